"""This module joins the towers of all domains into one network for training."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metriclearn._typing import Array
from metriclearn.deep._readers.samples import BatchLoader

# Each domain's samples, and where each asked row lies once they are joined.
Batch = tuple[tuple[Any, ...], Tensor]


class MultiTowerNetwork(nn.Module):
    """This network sends each sample through its own domain's augmentation and encoder."""

    def __init__(self, encoders: list[nn.Module]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(encoders)

    def forward(self, batch: Batch, augmentations: Sequence[Callable | None] = ()) -> Tensor:
        parts, order = batch
        embeddings = []
        for encoder, augment, part in zip_longest(self.encoders, augmentations, parts):
            if augment is not None:
                with torch.autocast(order.device.type, enabled=False):
                    part = augment(part)
            embeddings.append(encoder(part))
        return torch.cat(embeddings)[order]


def concatenate_loaders(loaders: list[BatchLoader]) -> BatchLoader:
    """Return a loader whose row numbers run through all the given loaders in turn."""
    ends = np.cumsum([loader.n_rows for loader in loaders])

    def take(rows: Array) -> Batch:
        domains, parts = np.searchsorted(ends, rows, side="right"), []
        order, n_taken = np.empty(len(rows), np.int64), 0
        for domain, loader in enumerate(loaders):
            own = rows[domains == domain] - (ends[domain] - loader.n_rows)
            order[domains == domain] = n_taken + np.arange(len(own))
            own = np.resize(own, max(2, len(own)))  # batch norm needs two rows
            parts.append(loader.take(own))
            n_taken += len(own)
        return tuple(parts), torch.from_numpy(order)

    return BatchLoader(int(ends[-1]), take)
