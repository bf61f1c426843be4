"""Folds and hold-outs that never part a unit. The splitters see one item for each unit."""

import warnings
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import KFold, StratifiedKFold, TimeSeriesSplit, check_cv

from metriclearn._typing import Array
from metriclearn._validation import check_indices
from metriclearn.constraints import linked_groups

# StratifiedKFold takes time in proportion to the rows times the strata.
MOST_STRATA = 1000


class Split(NamedTuple):
    """The sorted positions of the items to learn from, and of those that are held out."""

    training: Array
    held: Array

    @classmethod
    def of_mask(cls, is_held: Array) -> "Split":
        return cls(np.flatnonzero(~is_held), np.flatnonzero(is_held))


def _strata_of_units(units: Array, strata: Array | None, n_bins: int) -> Array:
    """Give each unit its rarest class, or the bin of its mean if the strata are floats."""
    sizes = np.bincount(units)
    if strata is None:
        return np.zeros(len(sizes), np.intp)
    if strata.dtype.kind == "f":
        ranks = np.argsort(np.argsort(np.bincount(units, strata) / sizes, kind="stable"))
        return ranks * np.clip(n_bins, 1, 100) // len(sizes)
    _, codes, counts = np.unique(strata, return_inverse=True, return_counts=True)
    return codes[np.lexsort((counts[codes], units))[np.cumsum(sizes) - sizes]]


def make_folds(
    units: Array, n_folds: int, generator: np.random.Generator, strata: Array | None = None
) -> list[Split]:
    """Split into folds that each have their share of every class, or of every range of a float.

    There are never more folds than units, and a single unit gives none.
    """
    units = np.unique(units, return_inverse=True)[1]
    n_units = int(units.max()) + 1
    if (n_folds := min(n_folds, n_units)) < 2:
        return []
    labels = _strata_of_units(units, strata, n_units // n_folds)
    counts = np.bincount(labels)
    kind = StratifiedKFold if counts.max() >= n_folds and len(counts) <= MOST_STRATA else KFold
    splitter = kind(n_folds, shuffle=True, random_state=int(generator.integers(2**31)))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of small classes
        return [Split.of_mask(np.isin(units, held)) for _, held in splitter.split(labels, labels)]


def hold_out(
    units: Array,
    fraction: float,
    generator: np.random.Generator,
    strata: Array | None = None,
    least: int = 1,
) -> Split:
    """Hold out a share of each stratum's units, with at least ``least`` of them on either side.

    A stratum that is too small for that stays in training.
    """
    units = np.unique(units, return_inverse=True)[1]
    labels = _strata_of_units(units, strata, int(fraction * units.max() / (5 * least)))
    sizes = np.bincount(labels)
    quotas = np.clip(np.round(fraction * sizes), least, sizes - least) * (sizes >= 2 * least)
    places = np.argsort(np.lexsort((generator.random(len(labels)), labels)))
    return Split.of_mask((places < (np.cumsum(sizes) - sizes + quotas)[labels])[units])


def hold_out_members(pairs: Array, fraction: float, generator: np.random.Generator) -> Split:
    """Split pairs of units so that no unit is on both sides. Pairs across the split are unused."""
    uses = np.bincount(pairs.ravel())
    # Units that pairs link stay side by side, so that few pairs are cut.
    clusters = linked_groups(pairs, len(uses))
    order = np.lexsort((generator.random(len(uses)), generator.random(len(uses))[clusters]))
    is_held = np.zeros(len(uses), bool)
    is_held[order] = np.cumsum(uses[order]) - uses[order] / 2 < fraction * uses.sum()
    n_held = is_held[pairs].sum(axis=1)
    return Split(np.flatnonzero(n_held == 0), np.flatnonzero(n_held == 2))


def time_folds(times: Array, n_folds: int) -> list[Split]:
    """Split so that each fold learns from the past, and holds out the stretch that follows.

    Equal times stay together.
    """
    moments, steps = np.unique(times, return_inverse=True)
    if (n_folds := min(n_folds, len(moments) - 1)) < 2:
        raise ValueError(f"Splitting by time needs at least 3 distinct times, not {len(moments)}.")
    return [
        Split(np.flatnonzero(steps <= past[-1]), np.flatnonzero(np.isin(steps, stretch)))
        for past, stretch in TimeSeriesSplit(n_folds).split(moments)
    ]


def splits_from(
    cv: Any, units: Array, generator: np.random.Generator, X: Any, y: Array, groups: Any = None
) -> list[Split]:
    """Read a user's ``cv``. A number gives :func:`make_folds`, and a splitter has its own way."""
    if isinstance(cv, Integral):
        if int(cv) < 2:
            raise ValueError(f"cv must be at least 2, or a splitter, not {cv!r}.")
        return make_folds(units, int(cv), generator, y)

    def positions(items: Any) -> Array:
        items = np.flatnonzero(items) if np.asarray(items).dtype == bool else items
        return np.sort(check_indices("cv", np.reshape(items, (-1, 1)), 1, len(y))[:, 0])

    splits = check_cv(cv, y, classifier=True).split(X, y, groups)
    return [Split(positions(training), positions(held)) for training, held in splits]
