"""This module warps both images of an aligned pair alike, which makes a new training object."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from metriclearn._typing import Array
from metriclearn.deep._multi_tower import Batch
from metriclearn.deep._readers.samples import BatchLoader, evenly_spaced_rows
from metriclearn.deep.augmentation import Augmentation

# With fewer pairs, pixels could find the partners by chance.
MIN_PAIRS = 16
# A warp displaces a grid of this many points a side, with this deviation in half image sides.
GRID_SIDE, DEVIATION = 4, 0.05


def slight_augmentation() -> Augmentation:
    """Return a weak augmentation, because position tells aligned objects apart."""
    return Augmentation(shift=0.02, rotation=2.0, scale=0.02, shear=0.02, flip=False)


def _pixel_patterns(loader: BatchLoader) -> Tensor:
    images = loader.take(evenly_spaced_rows(loader.n_rows, 100)).mean(dim=1, keepdim=True)
    rows = functional.adaptive_avg_pool2d(images, 32).flatten(1)
    rows = functional.normalize(rows - rows.mean(dim=1, keepdim=True))
    return functional.normalize(rows - rows.mean(dim=0))


def look_aligned(first: BatchLoader, second: BatchLoader) -> bool:
    """Return whether the correlation of their pixels alone finds most images' partners."""
    if first.n_rows < MIN_PAIRS:
        return False
    found = (_pixel_patterns(first) @ _pixel_patterns(second).T).abs().argmax(dim=1)
    return bool((found == torch.arange(len(found))).float().mean() > 0.5)


def draw_warps(objects: Array, generator: np.random.Generator) -> tuple[Array, Array]:
    """Draw a warp for each row: its grid's displacements, and a sign that is -1 to flip.

    Rows that show the same object get the same warp.
    """
    distinct, owners = np.unique(objects, return_inverse=True)
    displacements = generator.normal(0, DEVIATION, (len(distinct), 2, GRID_SIDE, GRID_SIDE))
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
