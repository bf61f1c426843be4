"""Thresholds whose false-accept rate holds for new people, by conformal risk control.

A person's loss is the share of their impostor trials that a threshold accepts. If n people lose L
in all, a new person's expected loss is at most (L + 1) / (n + 1), where the 1 allows for the worst
that the new person can add. Further samples of the same n people do not shrink that allowance.
"""

import math
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from metriclearn._threads import Workers
from metriclearn._typing import Array
from metriclearn.distances import Segment, search_segments
from metriclearn.metrics._verification import thresholds_around


class Trials(NamedTuple):
    """Impostor distances, with the loss that each adds if it is accepted."""

    distances: Array
    losses: Array
    n_people: int
    allowance: float = 1.0

    def people_needed(self, rate: float) -> int:
        """Return the fewest people with whom the bound can reach this rate."""
        return math.ceil(self.allowance * (1 / rate - 1) - 1e-9)

    def budget(self, rate: float) -> float:
        """Return the total loss that the bound permits."""
        return rate * (self.n_people + self.allowance) - self.allowance + 1e-9

    def threshold(self, rate: float) -> float:
        """Return the largest of the distances that the budget permits, or a value below all."""
        distinct, codes = np.unique(self.distances, return_inverse=True)
        totals = np.bincount(codes, self.losses).cumsum()
        n_accepted = np.searchsorted(totals, self.budget(rate), side="right")
        return float(distinct[n_accepted - 1] if n_accepted else thresholds_around(distinct)[0])

    def thresholds_by_growth(self, rate: float) -> list[list[float]]:
        """List rising factors of a gallery's growth, each with the threshold that keeps the rate.

        A gallery that is g times as large admits at most g times as many strangers, if the new
        members are like the old. The list ends where the people are too few for ``rate / g``.
        """
        growths = np.geomspace(1, max(1, rate * (self.n_people / self.allowance + 1)), 64).tolist()
        most = {self.threshold(rate / growth): growth for growth in growths}
        return [[growth, threshold] for threshold, growth in most.items()]


def nearest_other_ids(
    contents: Iterable[tuple[Array, ...]], queries: Array, names: Array, workers: Workers
) -> tuple[Array, set]:
    """Return each query's distance to the nearest row of another id, and the ids of the rows."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    own = np.array([numbers[name] for name in names])
    squares = np.full(len(queries), np.inf)
    enrolled: set = set()
    for rows, ids, *_ in contents:
        # Sorted by id, the rows that a query must skip are one range.
        codes = np.array([numbers.get(name, -1) for name in ids])
        order = np.argsort(codes)
        skipped = np.searchsorted(codes[order], np.column_stack([own, own + 1]))
        found, _ = search_segments([Segment.of(rows[order])], queries, 1, workers, skipped)
        np.minimum(squares, found[:, 0], out=squares)
        enrolled.update(ids)
    return np.sqrt(squares), enrolled


def gallery_thresholds(
    distances: Array, names: Array, copies: Array, enrolled: set, rate: float
) -> list[list[float]]:
    """Choose a gallery's thresholds from each sample's distance to the nearest other id.

    Samples with no name are one person if they have the same number in ``copies``.
    """
    if not np.isfinite(distances).any():
        raise ValueError("No sample could be mistaken for another id. Enrol identities first.")
    numbers: dict = {}
    keys = [(copy,) if name is None else name for name, copy in zip(names, copies, strict=True)]
    people = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    losses = 1 / np.bincount(people)[people]
    is_member = np.array([name in enrolled for name in names])
    n_members, n_ids = len(np.unique(people[is_member])), len(enrolled)
    options = [Trials(distances[~is_member], losses[~is_member], len(numbers) - n_members)]
    if n_ids > 1:
        # A member meets one id fewer than a stranger does, and two members who look alike both
        # lose by it, which doubles what one more person can add.
        scaled = losses * np.where(is_member, n_ids / (n_ids - 1), 1)
        options.append(Trials(distances, scaled, len(numbers), 1 + n_members / n_ids))
    lacking = min(trials.people_needed(rate) - trials.n_people for trials in options)
    best = max(options, key=lambda trials: trials.budget(rate))
    if lacking > 0:
        reachable = min(
            option.allowance / (option.n_people + option.allowance) for option in options
        )
        raise ValueError(
            f"A false-accept rate of {rate:g} cannot be assured from {len(numbers):,} people, of "
            f"whom {n_members:,} are enrolled, however many samples each has. Add samples of "
            f"{lacking:,} more people who are not enrolled (their ids may be None), or ask for a "
            f"rate of at least {math.ceil(reachable * 1e4) / 1e4:g}."
        )
    return best.thresholds_by_growth(rate)


def pair_threshold(distances: Array, identities: Array, rate: float) -> float:
    """Choose a threshold from dissimilar pairs, whose ``identities`` have the shape (m, 2)."""
    _, people, uses = np.unique(identities.ravel(), return_inverse=True, return_counts=True)
    losses = (1 / uses[people]).reshape(-1, 2).sum(axis=1)
    # Where each person is in a single pair, two people make one trial.
    trials = Trials(distances, losses, len(uses), max(1, len(uses) / len(distances)))
    if (lacking := trials.people_needed(rate) - len(uses)) > 0:
        warnings.warn(
            f"A false-accept rate of {rate:g} cannot be measured on {len(distances):,} dissimilar "
            f"pairs of {len(uses):,} people. The threshold rejects all those pairs, but assures no "
            f"rate for new people. Calibrate on {lacking:,} more people.",
            stacklevel=4,
        )
    return trials.threshold(rate)
