"""This module recognises the containers that hold samples, and the kind of sample inside."""

import ast
import os
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image
from scipy import sparse
from torch.utils.data import DataLoader, Dataset, IterableDataset

from metriclearn._images import image_suffixes, list_images
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import unwrap


@dataclass(frozen=True)
class BatchLoader:
    """A batch loader reads samples only when ``take`` is given their row numbers."""

    n_rows: int
    take: Callable[[Array], Any]


class Reader(Protocol):
    """A reader preprocesses one kind of sample, and opens a collection of them as a loader."""

    def open(self, samples: Any) -> BatchLoader: ...


class DatasetField(Sequence):
    """This view lists the samples, or the labels, of a Dataset of ``(sample, label)``."""

    def __init__(self, dataset: Any, field: int = 0) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise ValueError(
                "A Dataset needs a length and indexing, because batches pick rows. Give a stream "
                "to partial_fit, a part at a time."
            )
        self._dataset, self._field = dataset, field

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: Any) -> Any:
        item = self._dataset[range(len(self))[row]]
        is_record = isinstance(item, tuple)
        item = item[self._field] if is_record else None if self._field else item
        return unwrap(item)


def _is_folder(X: SamplesLike) -> bool:
    return isinstance(X, str | PathLike) and os.path.isdir(X)


def labels_within(X: SamplesLike, samples: Any) -> Any:
    """Return the labels of a folder or of a Dataset of ``(sample, label)``, and otherwise None."""
    if _is_folder(X):
        if loose := [path for path in samples if path.parent == Path(X)]:
            raise ValueError(f"{loose[0]} has no class. Move it into the subfolder of its class.")
        return [path.relative_to(X).parts[0] for path in samples]
    if isinstance(X, Dataset) and isinstance(X[0], tuple) and len(X[0]) > 1:
        return [np.asarray(label).tolist() for label in DatasetField(X, 1)]
    return None


def _first_sample(samples: Any) -> Any:
    """Return the first sample that has a type to go by, which None, NaN and NA have not."""
    typed = (
        sample
        for sample in islice(samples, 10_000)
        if isinstance(sample, Sized | PathLike | Image.Image | ast.AST)
    )
    return next(typed, None)


def as_samples(X: SamplesLike, may_be_folder: bool = True) -> Any:
    """Return a table, an array or a sequence of samples. Nothing large is copied."""
    if may_be_folder and _is_folder(X):
        return list_images(X)[0]
    if isinstance(X, str | bytes | PathLike | Image.Image | ast.AST):
        raise ValueError(
            "X is a single sample, and not a folder. Pass a list of samples, even of only one."
        )
    if isinstance(X, DataLoader):
        raise ValueError(
            "X is a DataLoader, but training draws its own batches. Pass X.dataset, and set "
            "batch_size and n_workers on the estimator."
        )
    X = DatasetField(X) if isinstance(X, Dataset) else unwrap(X)
    if not (isinstance(X, Sequence | np.ndarray) or sparse.issparse(X) or hasattr(X, "columns")):
        X = np.asarray(X)
    shape = X.shape if hasattr(X, "shape") else (len(X),)
    if not shape or shape[0] == 0:
        raise ValueError(f"X must be a list or an array of samples, but its shape is {shape}.")
    if shape[1:] == (1,) and not sparse.issparse(X):
        column = np.asarray(X)[:, 0]
        kinds = str | PathLike | tuple | list | ast.AST
        return column if isinstance(_first_sample(column), kinds) else X
    return X


def _starts_with_a_string(sample: Any) -> bool:
    for _ in range(100):  # a list may hold itself
        if isinstance(sample, list | tuple) and sample:
            sample = sample[0]
        else:
            break
    return isinstance(sample, str)


def _holds_trees(samples: Any, first: Any) -> bool:
    """Some trees are a single symbol or have one level, so the first sample need not show it."""
    if not _starts_with_a_string(first):
        return isinstance(first, ast.AST)
    return any(
        isinstance(sample, ast.AST)
        or (isinstance(sample, list | tuple) and any(isinstance(p, list | tuple) for p in sample))
        for sample in islice(samples, 20 if isinstance(samples, DatasetField) else 1000)
    )


def kind_of(samples: Any) -> str:
    """Return "table", "images", "text", "sequence" or "tree", by types. All strings are text."""
    if sparse.issparse(samples) or hasattr(samples, "columns"):
        return "table"
    first = _first_sample(samples)
    if _holds_trees(samples, first):
        return "tree"
    if isinstance(first, str):
        return "text"
    if isinstance(first, PathLike | Image.Image) or np.ndim(first) >= 2:
        return "images"
    if isinstance(first, list | tuple) and (not first or isinstance(first[0], str)):
        return "sequence"
    return "table"


def mostly(strings: Any, holds: Callable[[str], bool]) -> bool:
    rows = evenly_spaced_rows(len(strings), 20)
    return 2 * sum(holds(str(strings[row])) for row in rows) > len(rows)


def ends_like_an_image(name: str) -> bool:
    return name.lower().endswith(image_suffixes())


def kind_to_fit(samples: Any) -> str:
    """Return the kind for a fit to record. Strings are images if most of them look like paths."""
    kind = kind_of(samples)
    if kind == "text" and mostly(samples, lambda s: ends_like_an_image(s) or os.path.isfile(s)):
        return "images"
    return kind


def evenly_spaced_rows(n_rows: int, most: int) -> Array:
    """Return up to ``most`` row numbers, evenly spaced."""
    return np.linspace(0, n_rows - 1, min(n_rows, most)).round().astype(np.intp)


def as_strings(samples: Any) -> list[str]:
    for row, sample in enumerate(samples):
        if not isinstance(sample, str):
            raise ValueError(f"Each sample must be a string, but row {row} is {sample!r:.60}.")
    return list(map(str, samples))


def check_finite(values: Array, rows: Array) -> None:
    is_finite = np.isfinite(values.reshape(len(values), -1)).all(axis=1)
    if not is_finite.all():
        raise ValueError(f"Row {rows[is_finite.argmin()]} of X contains NaN, infinity or a mask.")
