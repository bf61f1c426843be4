"""Save and load models, without pickle. ``docs/saving.md`` defines the format."""

from os import PathLike
from pathlib import Path
from typing import Any

from metriclearn.persistence._container import read_container, write_container
from metriclearn.persistence._values import Decoder, Encoder


def save(obj: Any, path: str | PathLike) -> None:
    """Write a model to one file. A save that fails or is killed leaves the earlier file whole.

    Parameters
    ----------
    obj : estimator, Gallery or Pipeline
        The model, fitted or not. See :doc:`/saving` for the steps that a Pipeline may hold.
    path : str or path
        The file to write or replace.

    Raises
    ------
    TypeError
        If the model holds something that cannot be saved.

    Examples
    --------
    >>> import tempfile
    >>> from metriclearn import LMNN, load, save
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(LMNN(n_neighbors=5), f"{folder}/model.mlearn")
    ...     load(f"{folder}/model.mlearn")
    LMNN(n_neighbors=5)
    """
    encoder = Encoder()
    write_container(Path(path), encoder.encode_model(obj), encoder.arrays)


def load(path: str | PathLike, *, network: Any = None) -> Any:
    """Read a file that :func:`save` wrote. It runs no pickle, and no code from the file.

    Parameters
    ----------
    path : str or path
        The file, from this release or an earlier one.
    network : torch.nn.Module or list of them, optional
        If the model was built on modules of your own, new instances of those. They are copied,
        and the copies receive the saved weights.

    Returns
    -------
    estimator, Gallery or Pipeline
        The model, which gives the outputs that it gave when it was saved.

    Raises
    ------
    ValueError
        If the file is cut short, corrupted, of another kind or from a newer release.
    """
    version, root, arrays = read_container(Path(path))
    modules = network if isinstance(network, list | tuple) else [] if network is None else [network]
    try:
        return Decoder(version, arrays, list(modules)).decode(root)
    except (LookupError, TypeError, AttributeError, AssertionError, RuntimeError) as error:
        raise ValueError(
            f"{path} is corrupted: it describes no valid model ({error!r})."
        ) from error
