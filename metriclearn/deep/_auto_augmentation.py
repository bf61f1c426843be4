"""This module resolves the options of an Augmentation that are "auto"."""

from collections.abc import Callable
from typing import Any

import numpy as np

from metriclearn._typing import Array
from metriclearn.deep._readers.samples import BatchLoader
from metriclearn.deep._supervision import LabelSupervision, Supervision
from metriclearn.deep.augmentation import Augmentation

# Flipping starts if flipped pairs keep this share of their similarity.
FLIP_ABOVE = 0.75
# Below this share, and with more than this many classes, rotated images serve as new classes.
ROTATE_BELOW, MANY_CLASSES = 0.65, 100


def has_auto_flip(augment: Any) -> bool:
    return isinstance(augment, Augmentation) and augment.flip == "auto"


def choose_flip_and_rotate90(
    embed: Callable[[Array, BatchLoader], Array],
    loader: BatchLoader,
    supervision: Supervision,
    augmentations: list[Any],
) -> tuple[bool, bool]:
    """Decide on both options by whether flipped images still embed near their class.

    Pixels cannot tell a flipped face from a flipped letter, but a partly trained network can.
    """

    def take_flipped(rows: Array) -> Any:
        parts, order = loader.take(rows)
        both = zip(parts, map(has_auto_flip, augmentations), strict=True)
        return tuple(part.flip(-1) if tried else part for part, tried in both), order

    first, second = supervision.similar_pairs(384).T
    partners = embed(second, loader)
    partners -= partners.mean(axis=0)
    loaders = loader, BatchLoader(loader.n_rows, take_flipped)
    plain, flipped = (np.vdot(embed(first, either), partners) for either in loaders)
    has_many = isinstance(supervision, LabelSupervision) and supervision.codes.max() >= MANY_CLASSES
    return bool(flipped > FLIP_ABOVE * plain > 0), bool(has_many and flipped < ROTATE_BELOW * plain)
