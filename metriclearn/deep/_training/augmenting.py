"""This module applies the augmentations that span a batch, and resolves those that are "auto"."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import clone

from metriclearn._typing import Array
from metriclearn.deep._readers.samples import BatchLoader
from metriclearn.deep._training.batches import Step
from metriclearn.deep._training.class_warps import draw_warps, warp
from metriclearn.deep._training.multi_tower import Batch
from metriclearn.deep._training.supervision import LabelSupervision, Supervision
from metriclearn.deep.augmentation import Augmentation, rotate_together

# "auto" is decided at this share of the fit.
TEST_PROGRESS = 0.2
# Flipping starts if flipped pairs keep this share of their similarity.
FLIP_ABOVE = 0.75
# Below this share, and with more than this many classes, rotated images serve as new classes.
ROTATE_BELOW, MANY_CLASSES = 0.65, 100


def _has_auto_flip(augment: Any) -> bool:
    return isinstance(augment, Augmentation) and augment.flip == "auto"


class Augmenter:
    """An augmenter holds each tower's augmentation.

    All towers and processes must rotate a batch alike, and warp a class alike, so it does that for
    them. ``choice`` is the outcome of the test behind "auto": whether to flip, and to rotate.
    """

    def __init__(self, augmentations: list[Any], supervision: Supervision) -> None:
        self._given, self._supervision = augmentations, supervision
        self.has_test = any(map(_has_auto_flip, augmentations))
        self._warp = max(getattr(each, "class_warp", 0) for each in augmentations)
        if self._warp and not isinstance(supervision, LabelSupervision):
            raise ValueError("class_warp needs class labels. Use fit, or leave it at 0.")
        self.choose(None)

    def choose(self, choice: tuple[bool, bool] | None) -> None:
        self.choice, (flips, rotates) = choice, choice or (False, False)
        self.resolved, self.of_towers, self._rotates = [], [], False
        for augment in self._given:
            own = augment
            if isinstance(augment, Augmentation):
                augment = clone(augment)
                if augment.rotate90 == "auto":
                    # A rotated image would no longer match a partner that is not rotated with it.
                    augment.rotate90 = (
                        rotates and _has_auto_flip(augment) and None not in self._given
                    )
                augment.flip = flips if augment.flip == "auto" else bool(augment.flip)
                self._rotates |= bool(augment.rotate90)
                own = clone(augment).set_params(rotate90=False)
            self.resolved.append(augment)
            self.of_towers.append(own)

    def keep(self, resolved: Any) -> None:
        """Resolve "auto" as an earlier fit did, from one tower's augmentation or from both."""
        first = resolved[0] if isinstance(resolved, tuple) else resolved
        if isinstance(first, Augmentation):
            self.choose((bool(first.flip), bool(first.rotate90)))

    def test(
        self, embed: Callable[[Array, BatchLoader], Array], loader: BatchLoader
    ) -> tuple[bool, bool]:
        """Decide on both options by whether flipped images still embed near their class.

        Pixels cannot tell a flipped face from a flipped letter, but a partly trained network can.
        """
        tried, supervision = list(map(_has_auto_flip, self._given)), self._supervision

        def take_flipped(rows: Array) -> Any:
            parts, order = loader.take(rows)
            both = zip(parts, tried, strict=True)
            return tuple(part.flip(-1) if flips else part for part, flips in both), order

        first, second = supervision.similar_pairs(384).T
        partners = embed(second, loader)
        partners -= partners.mean(axis=0)
        loaders = loader, BatchLoader(loader.n_rows, take_flipped)
        plain, flipped = (np.vdot(embed(first, either), partners) for either in loaders)
        has_many = (
            isinstance(supervision, LabelSupervision) and supervision.codes.max() >= MANY_CLASSES
        )
        return (
            bool(flipped > FLIP_ABOVE * plain > 0),
            bool(has_many and flipped < ROTATE_BELOW * plain),
        )

    def __call__(self, batch: Batch, step: Step) -> Batch:
        if self._rotates:
            batch = rotate_together(batch[0], *step.generator.integers(2, size=3)), batch[1]
        if self._warp:
            assert isinstance(self._supervision, LabelSupervision)
            # Drawn for the whole batch, since several processes may share a class.
            warps = draw_warps(self._supervision.codes[step.rows], self._warp, step.generator)
            batch = warp(batch, *(drawn[step.shard] for drawn in warps))
        return batch
