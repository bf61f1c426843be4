"""This module reads images from arrays, files or PIL."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch.nn import functional

from metriclearn._images import channels_first, decode, is_file_or_pil
from metriclearn._typing import Array
from metriclearn.deep._readers.samples import (
    BatchLoader,
    DatasetField,
    check_finite,
    evenly_spaced_rows,
)

# Larger images are reduced to this side unless a size is given.
LONGEST_SIDE = 64
# Decoded files are kept if they all fit in this many bytes, and are otherwise read for each batch.
MAX_CACHED_BYTES = 2**29


def _as_array(sample: Any) -> Array:
    if not is_file_or_pil(sample):
        return channels_first(np.asarray(sample)[None])
    colours = channels_first(np.asarray(decode(sample))[None])
    return colours[:, :1] if (colours == colours[:, :1]).all() else colours


@dataclass
class ImageReader:
    """This reader gives image batches of one ``shape``, with ``black`` at 0 and ``white`` at 1.

    Those two are in the units of arrays. Files always run from 0 to 255.
    """

    shape: list[int]
    black: float
    white: float

    @classmethod
    def fit(cls, samples: Any, size: tuple[int, int] | None, longest: float = LONGEST_SIDE) -> Self:
        shapes, black, white = [], 0.0, 0.0
        for row in evenly_spaced_rows(len(samples), 64):
            image = _as_array(samples[row])
            check_finite(image, row[None])
            shapes.append(image.shape[1:])
            black, white = min(black, float(image.min())), max(white, float(image.max()))
        if black == 0 and white <= 255:
            white = 1.0 if 0 < white <= 1 and not is_file_or_pil(samples[0]) else 255.0
        channels, *sides = np.array(shapes).T
        typical = np.median(sides, axis=1)
        height, width = size or np.ceil(typical * min(1, longest / typical.max()))
        return cls([int(channels.max()), int(height), int(width)], black, white)

    def _conform(self, images: Array, black: float, white: float) -> torch.Tensor:
        batch = torch.from_numpy(images.astype(np.float32, order="C")).sub_(black)
        batch /= white - black
        n_channels, *size = self.shape
        if list(batch.shape[2:]) != size:
            batch = functional.interpolate(batch, size, mode="bilinear", antialias=True)
        if batch.shape[1] == 4 and n_channels in (1, 3):
            batch = 1 + (batch[:, :3] - 1) * batch[:, 3:]
        if batch.shape[1] == 3 and n_channels == 1:
            batch = torch.einsum("nchw,c->nhw", batch, torch.tensor([0.299, 0.587, 0.114]))[:, None]
        if batch.shape[1] not in (1, n_channels):
            raise ValueError(f"An image has {batch.shape[1]} channels, but the fit {n_channels}.")
        return batch.expand(-1, n_channels, -1, -1)

    def _read(self, sample: Any, row: Array) -> torch.Tensor:
        image = _as_array(sample)
        check_finite(image, row[None])
        return self._conform(
            image, *((0, 255) if is_file_or_pil(sample) else (self.black, self.white))
        )

    def open(self, samples: Any) -> BatchLoader:
        if isinstance(samples, np.ndarray) and samples.ndim > 1:
            images = channels_first(samples)

            def take_block(rows: Array) -> torch.Tensor:
                block = images[rows]
                check_finite(block, rows)
                return self._conform(block, self.black, self.white)

            return BatchLoader(len(samples), take_block)

        # A Dataset may change its samples at random, so they are never kept.
        fits = 4 * len(samples) * np.prod(self.shape) <= MAX_CACHED_BYTES
        keeps = fits and not isinstance(samples, DatasetField)
        kept: dict[int, torch.Tensor] = {}

        def read(row: Any) -> torch.Tensor:
            image = kept[row] if row in kept else self._read(samples[row], row)
            if keeps:
                kept[row] = image
            return image

        return BatchLoader(len(samples), lambda rows: torch.cat([read(row) for row in rows]))
