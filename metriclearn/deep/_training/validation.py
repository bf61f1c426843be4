"""This module holds data out of training, scores it, and decides when to stop."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from metriclearn._typing import Array
from metriclearn.constraints import linked_groups, pairs_from_labels
from metriclearn.deep._readers.samples import evenly_spaced_rows
from metriclearn.metrics import map_at_r
from metriclearn.validation import distinct_rows, hold_out, join_units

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
    copies: Array | None = None  # the unit of each row, which its copies share
    groups: Array | None = None
    usable_rows: Array | None = None  # for constraints, once whole classes have been held out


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
    codes: Array, rows: Array, scoring: str, generator: np.random.Generator
) -> Validation:
    """Build the score of the labelled rows that are held out."""
    if scoring == "auc":
        pairs, same = pairs_from_labels(codes[rows], MOST_PAIRS, random_state=generator)
        return ValidationPairs(rows[pairs[same]], rows[pairs[~same]])
    # In a gallery, a new class competes with the trained ones, which training makes attractive.
    others = np.flatnonzero(~np.isin(codes, codes[rows]))
    others = others[evenly_spaced_rows(len(others), MOST_DISTRACTORS)]
    labels = np.append(codes[rows], codes.max() + 1 + np.arange(len(others)))
    return ValidationQueries(np.append(rows, others), labels)


def choose_split(codes: Array) -> str:
    """Hold out whole classes if they are many, and outnumber the rows of a typical one."""
    sizes = np.bincount(codes)
    has_many = len(sizes := sizes[sizes > 1]) >= MANY_CLASSES and len(sizes) > np.median(sizes)
    return "classes" if has_many else "rows"


def linked_classes(similar: Array, n_rows: int) -> Array | None:
    """Return the classes that similar pairs link the rows into, or None if they form none.

    Wrong pairs, or a likeness that has degrees, chain most of the rows together.
    """
    codes = linked_groups(similar, n_rows)
    sizes = np.bincount(codes[np.unique(similar)], minlength=1)
    return codes if 3 * sizes.max() < 2 * sizes.sum() else None


def _whole_classes(codes: Array, distinct: Array, options: HoldOut) -> tuple[Array, Array]:
    """Return units that part no class, and the distinct rows that have a positive."""
    units = codes if options.copies is None else join_units(codes, options.copies)
    if options.groups is not None:
        # Groups that run across most classes, as writers do across letters, cannot stay whole.
        joined = join_units(units, options.groups)
        units = joined if 2 * joined.max() > codes.max() else units
    return units, distinct[np.bincount(codes[distinct])[codes[distinct]] > 1]


def n_classes_to_hold_out(codes: Array, options: HoldOut) -> int:
    """Count the classes that could be held out and scored, each without any of the others."""
    assert options.copies is not None
    units, rows = _whole_classes(codes, distinct_rows(codes, options.copies), options)
    return len(np.unique(units[rows]))


def hold_out_labelled(
    codes: Array, options: HoldOut, generator: np.random.Generator
) -> tuple[Array, str, Validation]:
    """Return the rows to train on, the kind of split, and the score of the other rows."""
    units = copies = np.arange(len(codes)) if options.copies is None else options.copies
    if options.groups is not None:
        units = join_units(copies, options.groups)
    distinct = distinct_rows(codes, copies)  # a copy is always nearest, so only one is scored
    split = choose_split(codes[distinct]) if options.split == "auto" else options.split
    if split == "classes":
        (units, rows), strata = _whole_classes(codes, distinct, options), None
    else:
        rows, strata = distinct, codes[distinct]
    if len(rows):
        rows = rows[hold_out(units[rows], options.fraction, generator, strata, least=2).held]
    held = np.isin(units, units[rows])
    if min(len(set(codes[held])), len(set(codes[~held]))) < 2:
        raise ValueError(TOO_FEW_TO_HOLD_OUT)
    validation = validation_of(codes, distinct[held[distinct]], options.scoring, generator)
    return np.flatnonzero(~held), split, validation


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
    needs_gain: bool = False  # whether a tie goes to the earlier weights

    def update(self, score: float, epoch: int, model: nn.Module, augmentation: Any) -> None:
        if score > self.highest:
            self.highest, self.improved_at = score, epoch
        if self.improved_at == epoch or (
            score >= self.highest - self.tolerance and not self.needs_gain
        ):
            self.score, self.epoch, self.augmentation = score, epoch, augmentation
            self.weights = copy.deepcopy(model.state_dict())
