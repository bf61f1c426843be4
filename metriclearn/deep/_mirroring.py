"""Settles the parts of an Augmentation that are "auto"."""

from collections.abc import Callable
from typing import Any

import numpy as np

from metriclearn._typing import Array
from metriclearn.deep._readers.samples import Source
from metriclearn.deep._supervision import Labels, Supervision
from metriclearn.deep.augmentation import Augmentation

# Mirroring starts if mirrored pairs keep this share of their likeness.
LIKENESS = 0.75
# Below this share, and with more than this many classes, turned pictures serve as further classes.
UNLIKENESS, MANY_CLASSES = 0.65, 100


def is_undecided(augment: Any) -> bool:
    return isinstance(augment, Augmentation) and augment.flip == "auto"


def choose_flip_and_turn(
    encode: Callable[[Array, Source], Array],
    source: Source,
    supervision: Supervision,
    augmentations: list[Any],
) -> tuple[bool, bool]:
    """Pixels cannot tell a mirrored face from a mirrored letter, but early encodings can."""

    def take_mirrored(rows: Array) -> Any:
        parts, order = source.take(rows)
        both = zip(parts, map(is_undecided, augmentations), strict=True)
        return tuple(part.flip(-1) if tried else part for part, tried in both), order

    first, second = supervision.similar_pairs(384).T
    partners = encode(second, source)
    partners -= partners.mean(axis=0)
    sources = source, Source(source.n_rows, take_mirrored)
    plain, mirrored = (np.vdot(encode(first, either), partners) for either in sources)
    has_many = isinstance(supervision, Labels) and supervision.codes.max() >= MANY_CLASSES
    return bool(mirrored > LIKENESS * plain > 0), bool(has_many and mirrored < UNLIKENESS * plain)
