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


def white_of_type(values: Array, name: Any, is_file: bool = False) -> float:
    """Return the white that the type of an image's values implies, and refuse if they belie it.

    The values never choose the range, since one bright pixel would then darken all the others.
    """
    has_16_bits = is_file or values.dtype == np.uint16
    white = 1 if values.dtype.kind in "bf" else 65535 if has_16_bits else 255
    # Resizing may overshoot the range a little. Cameras store 10 to 14 bits in 16, unscaled.
    is_outside = not -0.25 * white <= values.min() <= values.max() <= 1.25 * white
    if is_outside or (white == 65535 and 0 < np.quantile(values, 0.99) < white / 4):
        raise ValueError(
            f"The pixels of {name} run from {values.min():g} to {values.max():g}, but an image of "
            f"{values.dtype} must run from 0 to {white}. Scale it to 8 bits, or fit a Siamese "
            "with its pixel_range."
        )
    return white


def to_8_bits(values: Array, black: float, white: float) -> Image.Image:
    """Turn values of shape (channels, height, width) into a PIL image."""
    levels = (255 * (values.astype(np.float32) - black) / (white - black)).clip(0, 255)
    pixels = levels.round().astype(np.uint8).transpose(1, 2, 0)
    return Image.fromarray(pixels[..., 0] if len(values) == 1 else pixels)


def decode(sample: Any) -> Image.Image:
    """Return a file or PIL image as it looks: upright, in 8-bit RGB, and white where clear."""
    image = open_image(sample)
    if has_high_depth(image):
        values = np.asarray(image)[None]
        image = to_8_bits(values, 0, white_of_type(values, sample, is_file=True))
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
