"""This module loads batches through torch's DataLoader, and keeps decoded images."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from joblib import wrap_non_picklable_objects
from torch.utils.data import DataLoader, Dataset

from metriclearn._typing import Array
from metriclearn.deep._readers.samples import BatchLoader


class _Batches(Dataset):
    def __init__(self, load: Callable[[Any], Any]) -> None:
        # Where workers are spawned and not forked, as on macOS and Windows, they need a pickle.
        self._load = wrap_non_picklable_objects(load, keep_wrapper=False)

    def __getitem__(self, key: Any) -> Any:
        return self._load(key)


def _unchanged(batch: Any) -> Any:
    return batch


def data_loader(load: Callable[[Any], Any], keys: Iterable[Any], n_workers: int) -> DataLoader:
    """Return a DataLoader that yields ``load(key)`` for each key, in order."""
    return DataLoader(
        _Batches(load),
        batch_size=None,
        sampler=keys,
        num_workers=n_workers,
        collate_fn=_unchanged,
        persistent_workers=n_workers > 0,
        generator=torch.Generator(),  # without one, it draws from torch's global generator
    )


def cached(loader: BatchLoader, n_bytes: float) -> BatchLoader:
    """Keep the first rows that a loader of equal tensors gives, up to ``n_bytes`` of them."""
    first = loader.take(np.zeros(1, np.intp))
    capacity = min(loader.n_rows, int(n_bytes // first.nbytes))
    # One block, because small tensors among a step's large ones would fragment the heap.
    kept = first.new_empty(capacity, *first.shape[1:])
    places: dict[int, int] = {}

    def take(rows: Array) -> torch.Tensor:
        missing = np.unique(rows[[row not in places for row in rows]])
        fresh = dict(zip(missing, loader.take(missing), strict=True)) if len(missing) else {}
        for row in missing[: capacity - len(places)]:
            places[row] = len(places)
            kept[places[row]] = fresh[row]
        return torch.stack([fresh[row] if row in fresh else kept[places[row]] for row in rows])

    return BatchLoader(loader.n_rows, take)
