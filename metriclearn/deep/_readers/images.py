"""This module reads images from arrays, files or PIL."""

from dataclasses import dataclass
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
from torch.nn import functional

from metriclearn._images import (
    channels_first,
    decode,
    has_high_depth,
    image_suffixes,
    is_file_or_pil,
    open_image,
    white_of_type,
)
from metriclearn._typing import Array
from metriclearn.deep._readers.samples import (
    BatchLoader,
    DatasetField,
    check_finite,
    evenly_spaced_rows,
)

# Larger images are reduced to this side unless a size is given.
LONGEST_SIDE = 64


def _as_array(sample: Any) -> tuple[Array, str]:
    """Return one image as a batch, and its source: "array", "8-bit" or "high-depth"."""
    if not is_file_or_pil(sample):
        return channels_first(np.asarray(sample)[None]), "array"
    if has_high_depth(image := open_image(sample)):
        return np.asarray(image)[None, None], "high-depth"
    colours = channels_first(np.asarray(decode(image))[None])
    return colours[:, :1] if (colours == colours[:, :1]).all() else colours, "8-bit"


def check_batch_axis(samples: Any, fitted_shape: list[int]) -> None:
    """Refuse one colour image that would be read as a stack of grey ones."""
    if is_file_or_pil(samples[0]) or len(shape := np.shape(samples[0])) != 2:
        return
    has_channels_last = shape[1] <= 4 and list(shape) != fitted_shape[-2:]
    has_channels_first = len(fitted_shape) == 3 and len(samples) == fitted_shape[0] in (3, 4)
    if has_channels_last or (has_channels_first and hasattr(samples, "shape")):
        raise ValueError(
            f"X has the shape {(len(samples), *shape)}, which may be one image without a batch "
            "axis. Pass [image] for one image, or X[:, None] for a stack of grey ones."
        )


@dataclass
class ImageReader:
    """This reader gives image batches of one ``shape``, with ``black`` at 0 and ``white`` at 1.

    Those two are in the units of arrays, and of high-depth files if ``covers_files``. Other files
    have the range of their type.
    """

    shape: list[int]
    black: float
    white: float
    covers_files: bool

    @classmethod
    def fit(cls, samples: Any, size: tuple[int, int] | None, longest: float = LONGEST_SIDE) -> Self:
        # A stray file is named now, and not when a batch happens to draw it.
        if is_file_or_pil(samples[0]) and not isinstance(samples, DatasetField):
            suffixes = image_suffixes()
            for path in samples:
                if isinstance(path, str | PathLike) and not str(path).lower().endswith(suffixes):
                    open_image(path)
        shapes, black, white, covers_files = [], 0.0, 0.0, False
        for row in evenly_spaced_rows(len(samples), 64):
            image, source = _as_array(samples[row])
            check_finite(image, row[None])
            shapes.append(image.shape[1:])
            covers_files |= source == "high-depth"
            if source != "8-bit":
                black, white = min(black, float(image.min())), max(white, float(image.max()))
        if black == 0 and white <= 255:
            white = max(1.0, white) if 0 < white < 2 else 255.0
        else:
            covers_files = True
        channels, *sides = np.array(shapes).T
        typical = np.median(sides, axis=1)
        height, width = size or np.ceil(typical * min(1, longest / typical.max()))
        return cls([int(channels.max()), int(height), int(width)], black, white, covers_files)

    def _conform(self, images: Array, black: float, white: float) -> torch.Tensor:
        batch = torch.from_numpy(images.astype(np.float32, order="C")).sub_(black)
        batch /= white - black
        if list(batch.shape[2:]) != self.shape[1:]:
            batch = functional.interpolate(batch, self.shape[1:], mode="bilinear", antialias=True)
        return self.convert_channels(batch)

    def convert_channels(self, batch: torch.Tensor) -> torch.Tensor:
        """Give a batch the channels of the fit. Transparent parts become white."""
        n_channels = self.shape[0]
        if batch.shape[1] == 4 and n_channels in (1, 3):
            batch = 1 + (batch[:, :3] - 1) * batch[:, 3:]
        if batch.shape[1] == 3 and n_channels == 1:
            batch = torch.einsum("nchw,c->nhw", batch, torch.tensor([0.299, 0.587, 0.114]))[:, None]
        if batch.shape[1] not in (1, n_channels):
            raise ValueError(f"An image has {batch.shape[1]} channels, but the fit {n_channels}.")
        return batch.expand(-1, n_channels, -1, -1)

    def _read(self, sample: Any, row: Array) -> torch.Tensor:
        image, source = _as_array(sample)
        check_finite(image, row[None])
        if source == "8-bit":
            return self._conform(image, 0, 255)
        if source == "high-depth" and not self.covers_files:
            return self._conform(image, 0, white_of_type(image, f"image {row}", is_file=True))
        return self._conform(image, self.black, self.white)

    def open(self, samples: Any) -> BatchLoader:
        if isinstance(samples, np.ndarray) and samples.ndim > 1:
            images = channels_first(samples)

            def take_block(rows: Array) -> torch.Tensor:
                block = images[rows]
                check_finite(block, rows)
                return self._conform(block, self.black, self.white)

            return BatchLoader(len(samples), take_block)

        return BatchLoader(
            len(samples), lambda rows: torch.cat([self._read(samples[row], row) for row in rows])
        )
