"""The temperature that turns the logs of squared distances into calibrated probabilities."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

from metriclearn._typing import Array
from metriclearn.prototypes._prototypes import PrototypeTable, prototypes_by_class
from metriclearn.validation import make_folds

N_FOLDS = 3
# Folds are scored until they have given this many rows, and one gives at most that many.
ENOUGH_ROWS, MOST_ROWS = 150, 1000
# On nine data sets with one example a class, the best temperature was about this share of the
# spread of a row's log distances. The prior lies there, with that deviation of its logarithm.
SHARE_OF_SPREAD, PRIOR_DEVIATION = 0.7, 0.7
USUAL_SPREAD = 0.4


class Evidence(NamedTuple):
    """Evidence has held-out rows' log distances to the classes, and the column of the true one."""

    logs: Array
    truth: Array


def cross_validated(
    embed_without: Callable[[Array], Array | None],
    codes: Array,
    units: Array,
    alpha: float,
    generator: np.random.Generator,
) -> list[Evidence]:
    """Score rows by the prototypes of the other folds. A row with a unit of -1 is never scored.

    ``embed_without(held)`` embeds all rows by a model that has not learned from those, if it can.
    """
    found: list[Evidence] = []
    scored = np.flatnonzero(units >= 0)
    for fold in make_folds(units[scored], N_FOLDS, generator, codes[scored]):
        held = scored[fold.held]
        kept = np.setdiff1d(np.arange(len(codes)), held)
        asked = generator.permutation(held[np.isin(codes[held], codes[kept])])[:MOST_ROWS]
        if not len(asked) or (embeddings := embed_without(held)) is None:
            continue
        table = PrototypeTable.of(prototypes_by_class(embeddings[kept], codes[kept]), alpha)
        logs = np.vstack(list(table.log_distances(embeddings[asked])))
        # The best temperature is about proportional to 1 + 1/n, and a fold leaves fewer examples.
        n_kept, n_all = (np.bincount(each)[codes[asked], None] for each in (codes[kept], codes))
        logs *= (1 + 1 / n_all) / (1 + 1 / n_kept)
        found.append(Evidence(logs, np.searchsorted(table.classes, codes[asked])))
        if sum(len(each.truth) for each in found) >= ENOUGH_ROWS:
            break
    return found


def prior_temperature(table: PrototypeTable) -> float:
    """Guess the temperature from how unevenly far the classes are from each other."""
    if len(table.classes) < 3:
        return SHARE_OF_SPREAD * USUAL_SPREAD
    asked = table.means[table.class_starts[:: -(-len(table.classes) // 100)]] + table.origin
    others = np.sort(np.vstack(list(table.log_distances(asked))), axis=1)[:, 1:]
    # Two imagined classes with the usual spread steady the guess where classes are few.
    n_gaps, variance = others.shape[1] - 1, np.median(others.var(axis=1, ddof=1))
    return SHARE_OF_SPREAD * float((n_gaps * variance + 2 * USUAL_SPREAD**2) / (n_gaps + 2)) ** 0.5


def best_temperature(evidence: list[Evidence], prior: float) -> float:
    """Return the most probable temperature. The prior keeps it above 0 where no row is wrong."""
    gaps = [logs[np.arange(len(logs)), truth, None] - logs for logs, truth in evidence]

    def cost(shift: float) -> float:
        surprise = sum(logsumexp(each / (prior * np.exp(shift)), axis=1).sum() for each in gaps)
        return surprise + (shift / PRIOR_DEVIATION) ** 2 / 2

    best = minimize_scalar(cost, bounds=(-6, 6), method="bounded", options={"xatol": 1e-3})
    return float(prior * np.exp(best.x))
