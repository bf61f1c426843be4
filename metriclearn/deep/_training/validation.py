"""This module holds data out of training, scores it, and decides when to stop."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from metriclearn._typing import Array
from metriclearn.constraints import pairs_from_labels
from metriclearn.deep._readers.samples import evenly_spaced_rows
from metriclearn.metrics import map_at_r

Embed = Callable[[Array], Array]
TOO_FEW_TO_HOLD_OUT = (
    "There is too little data to hold out positives and negatives and train on the rest. "
    "Change validation_fraction or validation_split, or set early_stopping=False."
)
# From this many classes, "auto" may hold out whole ones.
MANY_CLASSES = 20
MOST_PAIRS, MOST_DISTRACTORS = 10_000, 5_000


class HoldOut(NamedTuple):
    """A hold-out says what share of the data validates, whether as whole classes, and how."""

    fraction: float = 0.0
    split: str = "auto"
    scoring: str = "auc"


class ValidationPairs(NamedTuple):
    """These pairs of rows are held out from training, to score each epoch.

    If ``matched``, similar pair i is compared with dissimilar pair i alone.
    """

    similar: Array
    dissimilar: Array
    matched: bool = False

    def score(self, embed: Embed) -> float:
        """Return the chance that a similar pair is nearer than a dissimilar one."""
        rows, pairs = np.unique(np.vstack([self.similar, self.dissimilar]), return_inverse=True)
        first, second = embed(rows)[pairs.reshape(-1, 2).T]
        distances = np.linalg.norm(first - second, axis=1)
        if self.matched:
            return float(np.mean(np.less(*np.split(distances, 2))))
        return float(roc_auc_score(np.arange(len(distances)) >= len(self.similar), distances))


class ValidationQueries(NamedTuple):
    """These rows search one another. A row that is alone in its class only distracts."""

    rows: Array
    labels: Array

    def score(self, embed: Embed) -> float:
        return map_at_r(embed(self.rows), self.labels)


Validation = ValidationPairs | ValidationQueries


def validation_of(
    codes: Array, held: Array, scoring: str, generator: np.random.Generator
) -> Validation:
    """Build the score of the labelled rows that ``held`` marks."""
    rows = np.flatnonzero(held)
    if scoring == "auc":
        pairs, same = pairs_from_labels(codes[held], MOST_PAIRS, random_state=generator)
        return ValidationPairs(rows[pairs[same]], rows[pairs[~same]])
    # In a gallery, a new class competes with the trained ones, which training makes attractive.
    others = np.flatnonzero(~np.isin(codes, codes[held]))
    others = others[evenly_spaced_rows(len(others), MOST_DISTRACTORS)]
    labels = np.append(codes[held], codes.max() + 1 + np.arange(len(others)))
    return ValidationQueries(np.append(rows, others), labels)


def n_usable_classes(codes: Array) -> int:
    return int(np.count_nonzero(np.bincount(codes) > 1))


def choose_split(codes: Array) -> str:
    """Hold out whole classes if they are many, and outnumber the rows of a typical one."""
    sizes = np.bincount(codes)
    has_many = len(sizes := sizes[sizes > 1]) >= MANY_CLASSES and len(sizes) > np.median(sizes)
    return "classes" if has_many else "rows"


def rows_to_hold_out(
    codes: Array, fraction: float, split: str, generator: np.random.Generator
) -> Array:
    sizes, held = np.bincount(codes), np.zeros(len(codes), bool)
    usable = np.flatnonzero(sizes > 1)
    if split == "classes":
        n_held = min(len(usable), max(2, round(fraction * len(usable))))
        held = np.isin(codes, generator.choice(usable, n_held, replace=False))
    for label in usable[sizes[usable] >= 4] if split == "rows" else ():
        n_held = np.clip(round(fraction * sizes[label]), 2, sizes[label] - 2)
        held[generator.choice(np.flatnonzero(codes == label), n_held, replace=False)] = True
    if min(len(set(codes[held])), len(set(codes[~held]))) < 2:
        raise ValueError(TOO_FEW_TO_HOLD_OUT)
    return held


@dataclass
class BestEpoch:
    """This record keeps the last weights that scored within ``tolerance`` of the highest score."""

    tolerance: float = 0.0
    highest: float = -np.inf
    score: float = -np.inf
    epoch: int = 0
    improved_at: int = 0
    weights: dict[str, Tensor] | None = None
    augmentation: Any = None  # the outcome of its "auto" options, as these weights knew it

    def update(self, score: float, epoch: int, model: nn.Module, augmentation: Any) -> None:
        if score > self.highest:
            self.highest, self.improved_at = score, epoch
        if score >= self.highest - self.tolerance:
            self.score, self.epoch, self.augmentation = score, epoch, augmentation
            self.weights = copy.deepcopy(model.state_dict())
