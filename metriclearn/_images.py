"""This module lists and decodes image files, and lays out image arrays."""

import warnings
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from metriclearn._typing import Array


def is_file_or_pil(sample: Any) -> bool:
    """Return whether a sample is a path or a PIL image, and so not an array."""
    return isinstance(sample, str | PathLike | Image.Image)


def image_suffixes() -> tuple[str, ...]:
    """Return the file endings, in lower case, of the formats that Pillow reads."""
    return tuple(end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN)


def list_images(folder: str | PathLike) -> tuple[Array, Array]:
    """List the images in a folder that has one subfolder for each class or person.

    Hidden files and folders are passed over. Other files that do not end like an image are left
    out with a warning.

    Parameters
    ----------
    folder : str or path
        The folder. Its subfolders are searched to any depth.

    Returns
    -------
    paths : ndarray of Path, of shape (n_images,)
        The images, sorted by path.
    labels : ndarray of object, of shape (n_images,)
        The name of each image's subfolder, or None for an image directly in ``folder``.

    Examples
    --------
    >>> from metriclearn import list_images
    >>> paths, names = list_images("people")  # doctest: +SKIP
    """
    found, strays, suffixes = [], [], image_suffixes()
    for entry in sorted(Path(folder).iterdir()):
        for path in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
            if path.is_dir() or any(part[0] == "." for part in path.relative_to(folder).parts):
                continue
            if path.suffix.lower() in suffixes:
                found.append((path, None if path == entry else entry.name))
            else:
                strays.append(path)
    if strays:
        warnings.warn(
            f"Left out {len(strays)} file(s) that are not images, such as {strays[0]}.",
            stacklevel=2,
        )
    if not found:
        raise ValueError(f"The folder {folder} holds no images.")
    paths, labels = np.array(found, dtype=object).T
    return paths, labels


def open_image(sample: Any) -> Image.Image:
    """Return a file or PIL image upright, in the mode in which it is stored."""
    try:
        if isinstance(sample, Image.Image):
            return ImageOps.exif_transpose(sample)
        with Image.open(sample) as opened:
            return ImageOps.exif_transpose(opened)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {sample}: {error}") from error


def has_high_depth(image: Image.Image) -> bool:
    """Return whether an image has 16- or 32-bit values, which Pillow's conversions would clip."""
    return image.mode[0] in "IF"


def nominal_range(values: Array) -> tuple[float, float]:
    """Return black and white: 0 to 1 for small floats, or the range of 8, 12 or 16 bits.

    Values that fit none of those span their own range.
    """
    low, high = min(0.0, float(values.min())), max(0.0, float(values.max()))
    if low == 0 and values.dtype.kind == "f" and high < 2:  # resizing may overshoot 1
        return 0.0, max(1.0, high)
    return low, next((top for top in (255.0, 4095.0, 65535.0) if low == 0 and high <= top), high)


def decode(sample: Any) -> Image.Image:
    """Return a file or PIL image as it looks: upright, in 8-bit RGB, and white where clear."""
    image = open_image(sample)
    if has_high_depth(image):
        if not np.isfinite(values := np.asarray(image)).all():
            raise ValueError(f"The image {sample} contains NaN or infinity.")
        black, white = nominal_range(values)
        levels = (values.astype(np.float64) - black) * (255 / (white - black))
        image = Image.fromarray(levels.round().astype(np.uint8))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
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
