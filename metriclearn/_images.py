"""This module decodes image files and lays out image arrays."""

from os import PathLike
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from metriclearn._typing import Array


def is_file_or_pil(sample: Any) -> bool:
    """Return whether a sample is a path or a PIL image, and so not an array."""
    return isinstance(sample, str | PathLike | Image.Image)


def decode(sample: Any) -> Image.Image:
    """Return a file or PIL image as it looks: upright, in 8-bit RGB, and white where clear."""
    try:
        if not isinstance(sample, Image.Image):
            with Image.open(sample) as opened:
                opened.load()
            return decode(opened)
        image = ImageOps.exif_transpose(sample)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {sample}: {error}") from error
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def channels_first(images: Array) -> Array:
    """Lay a stack of images out as (n, channels, height, width)."""
    if images.dtype.kind in "biuf":
        if images.ndim == 3:
            return images[:, None]
        if images.ndim == 4 and images.shape[3] <= min(4, images.shape[1] - 1):
            return images.transpose(0, 3, 1, 2)
        if images.ndim == 4:
            return images
    raise ValueError(
        "An image must be a file, a PIL image, or numbers of shape (height, width), with or "
        f"without an axis of channels, not {images.dtype} of shape {images.shape[1:]}. "
        "Reshape flat rows first."
    )
