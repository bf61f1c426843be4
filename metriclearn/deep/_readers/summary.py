"""This module records what input a fit saw, and compares later input with it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from metriclearn._images import decode, has_high_depth, is_file_or_pil, open_image
from metriclearn._linalg import dense
from metriclearn._samples import count
from metriclearn._typing import Array
from metriclearn.deep._readers.samples import evenly_spaced_rows, kind_of

# Values this many times larger or smaller than any in the fit are taken to be in other units.
SCALE_FACTOR = 8
_NAMES = {
    "table": "rows of numbers",
    "images": "images",
    "signals": "signals",
    "text": "strings",
    "sequence": "lists of tokens",
    "tree": "trees",
}


def _probe(samples: Any, most: int) -> list[Any]:
    """Return up to ``most`` evenly spaced samples."""
    rows = evenly_spaced_rows(count(samples), most)
    if hasattr(samples, "columns"):
        return list(np.asarray(getattr(samples, "iloc", samples)[rows]))
    if hasattr(samples, "tocsr"):
        samples = samples.tocsr()
        return [dense(samples[[row]])[0] for row in rows]
    return [samples[row] for row in rows]


def holds_floats(samples: Any) -> bool:
    return isinstance(samples, np.ndarray) and samples.dtype.kind == "f"


def _extremes(arrays: list[Any]) -> tuple[Array, Array]:
    """Return each sample's largest absolute value, and whether it goes clearly below zero."""
    bounds = np.array([(np.min(values), np.max(values)) for values in arrays], np.float64)
    magnitudes = np.abs(bounds).max(axis=1)
    return magnitudes, bounds[:, 0] < -0.1 * magnitudes


@dataclass
class InputSummary:
    """An input summary describes the samples of a fit, from a few evenly spaced ones."""

    kind: str
    shape: list[int]  # of the first sample, if that is an array
    magnitudes: list[float] | None  # the least and the most, over samples, of the largest value
    signed_share: float  # of samples with negative values

    @classmethod
    def of(cls, samples: Any, kind: str, is_numeric: bool) -> Self:
        if not is_numeric:
            return cls(kind, [], None, 0.0)
        shape: list[int] = []
        extremes = []
        for sample in _probe(samples, 64 if kind in ("images", "signals") else 512):
            if not is_file_or_pil(sample):
                shape = shape or list(np.shape(sample))
            elif not has_high_depth(sample := open_image(sample)):
                sample = np.array([0, 255])
            extremes.append(_extremes([np.asarray(sample)]))
        magnitudes, is_signed = np.hstack(extremes)
        return cls(kind, shape, [magnitudes.min(), magnitudes.max()], is_signed.mean())

    def check_kind(self, samples: Any) -> None:
        """Refuse samples that the reader would take for something that they are not."""
        found = kind_of(samples)
        if self.kind == "signals" and found in ("table", "images"):
            return  # their reader checks the shape
        if (self.kind, found) == ("images", "text"):
            return  # paths
        if (
            self.kind == "sequence"
            and found not in ("images", "tree")
            and not holds_floats(samples)
        ):
            return  # tokens come in many containers, which their reader checks
        if self.kind == "tree" and found != "images" and not holds_floats(samples):
            return  # a tree may be a string, a number or a flat tuple
        if (self.kind, found) == ("text", "sequence") and all(len(t) == 1 for t in samples[0]):
            return  # a string, spelled out
        if found != self.kind:
            hint = " Put a single image in a list." * (self.kind == "images" and found == "table")
            raise ValueError(
                f"The model was fitted on {_NAMES[self.kind]}, but X holds {_NAMES[found]}.{hint}"
            )

    def check_scale(self, samples: Any, white: float | None) -> None:
        """Refuse images in another range than the fit's, and warn of values that may be.

        ``white`` is that of the reader, if it has one.
        """
        if self.magnitudes is None:
            return
        (least, most), arrays = self.magnitudes, []
        most = max(most, white or 0)
        for sample in _probe(samples, 9):
            # A file states its own range, unless the fit has set that of high-depth images.
            if not is_file_or_pil(sample):
                arrays.append(np.asarray(sample))
            elif most > 255 and has_high_depth(image := open_image(sample)):
                arrays.append(np.asarray(image))
        if not arrays:
            return
        magnitudes, is_signed = _extremes(arrays)
        typical = np.median(magnitudes)
        if typical > SCALE_FACTOR * most or 0 < typical < least / SCALE_FACTOR:
            problem = f"reach about {typical:.3g}, but those of the fit {least:.3g} to {most:.3g}"
            # An image of the fit's own type may simply be dark.
            ceiling = {"f": 1, "u": 256.0 ** arrays[0].itemsize}.get(arrays[0].dtype.kind, 0)
            is_certain = typical > most or typical <= ceiling < least / 2
        elif self.kind == "images" and typical and abs(is_signed.mean() - self.signed_share) == 1:
            here, there = ("", "never ") if is_signed.all() else ("never ", "")
            problem = f"{here}go below zero, but those of the fit {there}did"
            is_certain = is_signed.all()
        else:
            return
        advice = "If X has another range or other units, scale it as the training data was scaled."
        if is_certain and self.kind == "images":
            raise ValueError(f"The values of X {problem}. {advice}")
        warnings.warn(f"The values of X {problem}. {advice}", stacklevel=2)


class EightBitImages(Sequence):
    """This view cuts high-depth images to 8 bits, as a model from a version 1 file expects."""

    def __init__(self, samples: Any) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, row: Any) -> Any:
        if not is_file_or_pil(sample := self._samples[row]):
            return sample
        image = open_image(sample)
        if image.mode.startswith("I;16"):
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB") if has_high_depth(image) else decode(image)
