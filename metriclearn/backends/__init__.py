"""Back ends that run LMNN's sum over impostors. Each is a ``Hinge``, for the same solvers."""

from collections.abc import Callable

from metriclearn._optional import require
from metriclearn._typing import Array, Samples
from metriclearn.objectives.hinge import Hinge
from metriclearn.objectives.impostor_hinge import ImpostorHinge

BACKENDS = ("threads", "dask", "torch")
# Moves a hinge whose points are the training rows times the given basis.
Backend = Callable[[ImpostorHinge, Array], Hinge]


def open_backend(name: str, rows: Samples, device: object) -> Backend:
    if name == "dask":
        require("distributed", "dask")
        from metriclearn.backends.on_dask import DaskBackend

        return DaskBackend(rows)
    if name == "torch":
        require("torch", "deep")
        from metriclearn._torch_devices import choose_device
        from metriclearn.backends.on_torch import TorchHinge

        chosen = choose_device(device)
        if chosen.type == "mps":
            raise ValueError("The certificate needs float64, which MPS lacks. Use device='cpu'.")
        return lambda hinge, basis: TorchHinge(hinge, chosen)
    return lambda hinge, basis: hinge
