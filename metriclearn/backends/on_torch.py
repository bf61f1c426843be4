"""The sum over impostors as tiled tensor operations, which can run on a GPU."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from metriclearn._threads import row_blocks
from metriclearn._typing import Array
from metriclearn.backends._moved import MovedHinge
from metriclearn.objectives.hinge import HingeSums
from metriclearn.objectives.impostor_hinge import FIRST_ALLOWANCE, SLACK, ImpostorHinge, most_pairs


class TorchHinge(MovedHinge):
    """A ``Hinge`` on a torch device, which holds each pair as ``anchor * n_rows + impostor``."""

    def __init__(self, local: ImpostorHinge, device: torch.device) -> None:
        super().__init__(local)
        self._device, n_dims = device, local.points.n_dims
        self._tile_entries = 2**21 if device.type == "cpu" else 2**27
        self._rows = self._tensor(local.points.project(np.eye(n_dims))[:, :n_dims])
        self._classes = self._tensor(local.class_ranges[:, 0])
        self._groups = None if local.groups is None else self._tensor(local.groups)
        counts = np.diff(local.targets.starts)
        is_target = np.arange(counts.max()) < counts[:, None]
        table = np.zeros(is_target.shape, np.int64)
        table[is_target] = local.targets.partners
        self._targets, self._is_target = self._tensor(table), self._tensor(is_target)
        self._allowance, self._most = FIRST_ALLOWANCE, most_pairs(len(counts), n_dims)
        self._stored: Tensor | None = None

    def _tensor(self, values: Array) -> Tensor:
        return torch.tensor(values, device=self._device)

    def _project(self, factor: Array, dtype: DTypeLike = np.float64) -> tuple[Tensor, Tensor]:
        """Return the mapped rows, and the margin plus the squared distance to each target."""
        mapping = self._tensor(factor.T.astype(dtype))
        mapped = self._rows.to(mapping.dtype) @ mapping
        to_targets = [(mapped - mapped[column]).square().sum(dim=1) for column in self._targets.T]
        reaches = self.margin + torch.stack(to_targets, dim=1)
        return mapped, reaches.where(self._is_target, -(torch.finfo(mapped.dtype).max ** 0.25))

    def _search(
        self, mapped: Tensor, radii: Tensor, allowance: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each tile's pairs within the radii, and the radius to which each row is complete.

        Products are in float64, which no setting of torch's makes less precise.
        """
        points, n_rows = mapped.double(), len(mapped)
        norms = points.square().sum(dim=1) * (1 - 1e-15 * (points.shape[1] + 8))
        for block in row_blocks(n_rows, max(16, self._tile_entries // n_rows)):
            tile = torch.addmm(norms, points[block], points.T, alpha=-2)
            is_other = self._classes[block, None] != self._classes
            if self._groups is not None:
                is_other &= self._groups[block, None] == self._groups
            limits = radii[block] - norms[block]
            chosen = (tile < limits[:, None]) & is_other
            if chosen.count_nonzero() > allowance * len(tile):
                nearest = tile.where(chosen, torch.inf).topk(allowance, largest=False)
                chosen &= torch.zeros_like(chosen).scatter_(1, nearest.indices, True)
                limits = limits.minimum(nearest.values[:, -1])
            yield block.start * n_rows + chosen.flatten().nonzero()[:, 0], limits + norms[block]

    def _every_pair(self, mapped: Tensor, reaches: Tensor, width: float) -> Iterator[Tensor]:
        radii = reaches.amax(dim=1) + width / 2
        return (keys for keys, _ in self._search(mapped, radii, len(mapped)))

    def _sum(
        self, mapped: Tensor, reaches: Tensor, keys: Iterable[Tensor], width: float
    ) -> HingeSums:
        n_rows, rows = len(mapped), self._rows.to(mapped.dtype)
        sums, forces = rows.new_zeros(4, dtype=torch.float64), torch.zeros_like(rows)
        target_weights = torch.zeros_like(reaches)

        def add_pairs(first: Tensor, second: Tensor, weights: Tensor) -> None:
            pulls = (rows[first] - rows[second]) * weights[:, None]
            forces.index_add_(0, first, pulls).index_add_(0, second, pulls, alpha=-1)

        for part in (
            part for tile in keys for part in tile.split(self._tile_entries // rows.shape[1])
        ):
            anchors, impostors = part // n_rows, part % n_rows
            excess = reaches[anchors] - (mapped[anchors] - mapped[impostors]).square().sum(1, True)
            slopes = (0.5 + excess / width).clamp(0, 1)
            smoothed = slopes * (excess + 0.5 * width * (1 - slopes))
            terms = excess.relu(), smoothed, slopes, slopes * excess
            sums += torch.stack([term.sum(dtype=torch.float64) for term in terms])
            target_weights.index_add_(0, anchors, slopes)
            weights = slopes.sum(dim=1)
            add_pairs(anchors[weights > 0], impostors[weights > 0], -weights[weights > 0])
        for targets, weights in zip(self._targets.T, target_weights.T, strict=True):
            add_pairs(torch.arange(n_rows, device=self._device), targets, weights)
        gradient = (rows.T @ forces).double().cpu().numpy()
        return HingeSums._make([*sums.tolist(), (gradient + gradient.T) / 2])

    def renew(self, factor: Array, width: float, keep: bool) -> float | None:
        mapped, reaches = self._project(factor)
        needed = reaches.amax(dim=1)
        found = self._search(mapped, needed * (1 + SLACK) + width / 2, self._allowance)
        keys, reached = (torch.cat(parts) for parts in zip(*found, strict=True))
        is_complete = bool((reached >= needed).all())
        earlier, self._stored = self._stored if keep else None, None
        if not is_complete and self._allowance == self._most:
            return self.total(factor)
        if earlier is not None and len(earlier) < self._most * len(mapped):
            keys = torch.cat([earlier, keys]).unique()
        self._stored = keys
        if is_complete:
            return self._sum(mapped, reaches, [keys], width).exact
        self._allowance = min(2 * self._allowance, self._most)
        return None

    def total(self, factor: Array) -> float:
        projection = self._project(factor)
        return self._sum(*projection, self._every_pair(*projection, 0), self.margin).exact

    def evaluate(self, factor: Array, width: float, dtype: DTypeLike) -> HingeSums:
        projection = self._project(factor, dtype)
        keys = self._every_pair(*projection, width) if self._stored is None else [self._stored]
        return self._sum(*projection, keys, width)
