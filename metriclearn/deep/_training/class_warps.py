"""This module warps all the images of a class alike, which makes a new class of them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from metriclearn._typing import Array
from metriclearn.deep._training.multi_tower import Batch

# A warp displaces a grid of this many points a side.
GRID_SIDE = 4


def draw_warps(classes: Array, size: float, generator: np.random.Generator) -> tuple[Array, Array]:
    """Draw a warp for each row: its grid's displacements, and a sign that is -1 to flip.

    Rows of the same class get the same warp. ``size`` is the deviation, as a share of the side.
    """
    distinct, owners = np.unique(classes, return_inverse=True)
    displacements = generator.normal(0, 2 * size, (len(distinct), 2, GRID_SIDE, GRID_SIDE))
    return displacements[owners], generator.choice([-1, 1], len(distinct))[owners]


def _warped(images: Tensor, displacements: Tensor, signs: Tensor) -> Tensor:
    sides = images.shape[2:]
    down, along = ((2 * torch.arange(side).to(displacements) + 1) / side - 1 for side in sides)
    positions = functional.interpolate(displacements, sides, mode="bicubic")
    positions[:, 0] += signs[:, None, None] * along
    positions[:, 1] += down[:, None]
    grid = positions.permute(0, 2, 3, 1)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def warp(batch: Batch, displacements: Array, signs: Array) -> Batch:
    """Apply the rows' warps to a batch of a :class:`MultiTowerNetwork`."""
    parts, order = batch
    sizes = [len(part) for part in parts]
    rows = np.zeros(sum(sizes), np.intp)  # any warp will do for the rows that pad a part
    rows[order.cpu().numpy()] = np.arange(len(order))
    own = (
        torch.from_numpy(drawn[rows]).to(parts[0]).split(sizes) for drawn in (displacements, signs)
    )
    return tuple(map(_warped, parts, *own)), order
