"""Pictures from files, from PIL and from arrays."""

from os import PathLike
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from metriclearn._typing import Array


def is_encoded(sample: Any) -> bool:
    return isinstance(sample, str | PathLike | Image.Image)


def decode(sample: Any) -> Image.Image:
    """A file or PIL image as it looks: upright, in 8-bit RGB, with transparent parts white."""
    try:
        if not isinstance(sample, Image.Image):
            with Image.open(sample) as opened:
                opened.load()
            return decode(opened)
        picture = ImageOps.exif_transpose(sample)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the picture {sample}: {error}") from error
    if picture.mode.startswith("I;16"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def channels_first(pictures: Array) -> Array:
    """Lay a stack of pictures out as (n, channels, height, width)."""
    if pictures.dtype.kind in "biuf":
        if pictures.ndim == 3:
            return pictures[:, None]
        if pictures.ndim == 4 and pictures.shape[3] <= min(4, pictures.shape[1] - 1):
            return pictures.transpose(0, 3, 1, 2)
        if pictures.ndim == 4:
            return pictures
    raise ValueError(
        "A picture must be a file, a PIL image, or numbers of shape (height, width), with or "
        f"without an axis of channels, not {pictures.dtype} of shape {pictures.shape[1:]}. "
        "Reshape flat rows first."
    )
