"""Pairs of pictures that line up. Warped alike, the two show an object that was never seen."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from metriclearn._typing import Array
from metriclearn.deep._branches import Batch
from metriclearn.deep._readers.samples import Source, spread_rows
from metriclearn.deep.augmentation import Augmentation

# With fewer pairs, pixels could find the partners by chance.
FEWEST_PAIRS = 16
# A warp moves a square of this many points a side, with this deviation in half sides.
N_KNOTS, DEVIATION = 4, 0.05


def slight_augmentation() -> Augmentation:
    """Position tells aligned objects apart, so each picture moves only a little on its own."""
    return Augmentation(shift=0.02, rotation=2.0, scale=0.02, shear=0.02, flip=False)


def _pixel_patterns(source: Source) -> Tensor:
    pictures = source.take(spread_rows(source.n_rows, 100)).mean(dim=1, keepdim=True)
    rows = functional.adaptive_avg_pool2d(pictures, 32).flatten(1)
    rows = functional.normalize(rows - rows.mean(dim=1, keepdim=True))
    return functional.normalize(rows - rows.mean(dim=0))


def look_aligned(first: Source, second: Source) -> bool:
    """Whether the correlation of their pixels alone finds most pictures' partners."""
    if first.n_rows < FEWEST_PAIRS:
        return False
    found = (_pixel_patterns(first) @ _pixel_patterns(second).T).abs().argmax(dim=1)
    return bool((found == torch.arange(len(found))).float().mean() > 0.5)


def draw_warps(objects: Array, generator: np.random.Generator) -> tuple[Array, Array]:
    """For each row, the moves of the knots, and -1 to mirror. Rows of one object get the same."""
    distinct, owners = np.unique(objects, return_inverse=True)
    moves = generator.normal(0, DEVIATION, (len(distinct), 2, N_KNOTS, N_KNOTS))
    return moves[owners], generator.choice([-1, 1], len(distinct))[owners]


def _warped(pictures: Tensor, moves: Tensor, signs: Tensor) -> Tensor:
    sides = pictures.shape[2:]
    down, along = ((2 * torch.arange(side).to(moves) + 1) / side - 1 for side in sides)
    places = functional.interpolate(moves, sides, mode="bicubic")
    places[:, 0] += signs[:, None, None] * along
    places[:, 1] += down[:, None]
    grid = places.permute(0, 2, 3, 1)
    return functional.grid_sample(pictures, grid, padding_mode="border", align_corners=False)


def warp(batch: Batch, moves: Array, signs: Array) -> Batch:
    """Apply the rows' warps to a batch of :class:`Branches`."""
    parts, order = batch
    sizes = [len(part) for part in parts]
    rows = np.zeros(sum(sizes), np.intp)  # any warp will do for the rows that pad a part
    rows[order.cpu().numpy()] = np.arange(len(order))
    own = (torch.from_numpy(drawn[rows]).to(parts[0]).split(sizes) for drawn in (moves, signs))
    return tuple(map(_warped, parts, *own)), order
