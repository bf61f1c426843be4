"""The towers of all domains, as one network over one numbering of the rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metriclearn._typing import Array
from metriclearn.deep._readers.samples import Source

# Each domain's samples, and where each asked row lies once they are joined.
Batch = tuple[tuple[Any, ...], Tensor]


class Branches(nn.Module):
    """One encoder for each domain, after its augmentation. Row numbers run through them all."""

    def __init__(self, encoders: list[nn.Module], augmentations: list[Callable | None]) -> None:
        super().__init__()
        self.encoders, self.augmentations = nn.ModuleList(encoders), augmentations

    def forward(self, batch: Batch) -> Tensor:
        parts, order = batch
        encodings = []
        for encoder, augment, part in zip(self.encoders, self.augmentations, parts, strict=True):
            if augment and self.training:
                with torch.autocast(order.device.type, enabled=False):
                    part = augment(part)
            encodings.append(encoder(part))
        return torch.cat(encodings)[order]


def joined(sources: list[Source]) -> Source:
    """The source of a :class:`Branches`."""
    ends = np.cumsum([source.n_rows for source in sources])

    def take(rows: Array) -> Batch:
        domains, parts = np.searchsorted(ends, rows, side="right"), []
        order, n_taken = np.empty(len(rows), np.int64), 0
        for domain, source in enumerate(sources):
            own = rows[domains == domain] - (ends[domain] - source.n_rows)
            order[domains == domain] = n_taken + np.arange(len(own))
            own = np.resize(own, max(2, len(own)))  # batch norm needs two rows
            parts.append(source.take(own))
            n_taken += len(own)
        return tuple(parts), torch.from_numpy(order)

    return Source(int(ends[-1]), take)
