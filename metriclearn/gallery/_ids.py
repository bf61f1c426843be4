"""Validation of the ids that samples are enrolled under."""

from collections.abc import Set
from typing import Any

import numpy as np

from metriclearn._typing import Array


def as_python(value: Any) -> Any:
    """Convert a NumPy or torch scalar or array. Dates stay, since NumPy makes integers of some."""
    is_date = getattr(getattr(value, "dtype", None), "kind", "") in ("M", "m")
    return value.tolist() if hasattr(value, "tolist") and not is_date else value


def check_ids(ids: Any, n_samples: int | None = None, allow_none: bool = False) -> Array:
    """Return the ids as an array of Python objects. A single id stands for every sample."""
    if len(shape := getattr(ids, "shape", ())) > 1:
        if shape[1:] != (1,):
            raise ValueError(f"ids must be one column, but their shape is {tuple(shape)}.")
        ids = np.asanyarray(ids)[:, 0]
    if isinstance(ids, Set) and n_samples is not None and len(ids) > 1:
        raise ValueError("A set of ids has no order to match the samples. Pass a list.")
    ids = as_python(ids)
    is_single = isinstance(ids, str | bytes | bytearray | memoryview) or not np.iterable(ids)
    names = [as_python(name) for name in ([ids] if is_single else ids)]
    for name in names:
        is_valid = isinstance(name, str | int | float) and name == name
        if not (is_valid or (allow_none and name is None)):
            raise ValueError(
                f"An id must be a string or a number, not {name!r:.60}. Fill in missing ids, and "
                "convert others, such as bytes or dates, to strings."
            )
    if n_samples is not None and not is_single and len(names) != n_samples:
        raise ValueError(f"X has {n_samples} samples, but there are {len(names)} ids.")
    return np.array(names * n_samples if is_single and n_samples is not None else names, object)
