"""Functions that count, pick and compare samples of any kind, for estimators around a learner."""

import sys
from collections.abc import Sequence
from hashlib import blake2b
from os import PathLike
from typing import Any

import numpy as np
from scipy import sparse

from metriclearn._typing import Array
from metriclearn._validation import unwrap
from metriclearn.validation import find_copies, join_units


def _is_dataset(samples: Any) -> bool:
    return "torch" in sys.modules and isinstance(samples, sys.modules["torch"].utils.data.Dataset)


def as_indexable(samples: Any) -> Any:
    """Return samples in a container that ``count`` and ``take`` can use."""
    if sparse.issparse(samples := unwrap(samples)):
        return samples.tocsr()
    is_listed = hasattr(samples, "shape") or isinstance(samples, Sequence) or _is_dataset(samples)
    return samples if is_listed else np.asarray(samples)


def count(samples: Any) -> int:
    return samples.shape[0] if hasattr(samples, "shape") else len(samples)


def take(samples: Any, rows: Array) -> Any:
    if hasattr(samples, "shape"):
        return getattr(samples, "iloc", samples)[rows]
    if _is_dataset(samples):
        return sys.modules["torch"].utils.data.Subset(samples, rows.tolist())
    return [samples[row] for row in rows]


def as_numbers(values: Any) -> Array | None:
    """Return the values as an array of numbers, or None if they are ragged or of another kind."""
    try:
        array = np.asarray(values)
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def _key(sample: Any) -> Any:
    if isinstance(sample, str | PathLike):
        return sample
    if (values := as_numbers(sample)) is not None:
        return values.shape, blake2b(values.tobytes(), digest_size=16).digest()
    parts = [sample]
    flat: list[int | str] = []
    while parts:  # a tree may be too deep for recursion
        part = parts.pop()
        if isinstance(part, list | tuple | np.ndarray):
            flat.append(len(part))
            parts.extend(part)
        else:
            flat.append(repr(part))
    return tuple(flat)


def keys_of(samples: Any) -> list[Any]:
    """Return a hashable value for each sample, which is equal for equal samples."""
    if sparse.issparse(samples):
        rows = samples.tolil()
        return [(*columns, *values) for columns, values in zip(rows.rows, rows.data, strict=True)]
    if hasattr(samples, "columns"):
        return [_key(row) for row in samples.to_numpy()]
    if _is_dataset(samples):
        return list(range(len(samples)))  # reading it may be slow, or give another item each time
    return [_key(sample) for sample in samples]


def copies_among(samples: Any) -> Array:
    """Return units in which equal samples share a number, as do near copies of a row of floats."""
    rows = samples.to_numpy() if hasattr(samples, "columns") else samples
    is_numeric = getattr(rows, "ndim", 0) == 2 and rows.dtype.kind == "f"
    if is_numeric and np.isfinite(rows.sum()):
        return join_units(np.arange(count(samples)), find_copies(rows))
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys_of(samples)])
