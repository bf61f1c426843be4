"""This module lets the candidates of a row compete, where a row has at most one partner.

A set of matches has a probability in proportion to the product of its pairs' odds. Each partner of
a row after the first multiplies that by the row's *tolerance*, which is nearly 0 if matches are one
to one, and 1 if a row may have any number. Belief propagation gives each pair's probability.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from metriclearn._typing import Array

STRICT = 1e-15
N_SWEEPS = 20
# Pairs with lower log odds than this do not compete.
NEGLIGIBLE = -12.0
# With more further partners than this for each match, a row's other candidates are no non-matches.
MOST_EXTRA = 0.2


class Graph(NamedTuple):
    """Pairs of rows, with the rows of both tables numbered in one sequence.

    ``ends`` has the shape (2, n_pairs). ``sizes`` are the numbers of rows of one table or of two.
    """

    ends: Array
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, pairs: Array, sizes: tuple[int, ...]) -> "Graph":
        offsets = [[0], [sizes[0] if len(sizes) > 1 else 0]]
        return cls(np.add(pairs.T, offsets, order="C"), sizes)

    @property
    def n_rows(self) -> int:
        return sum(self.sizes)

    @property
    def is_within(self) -> bool:
        return len(self.sizes) == 1

    def part(self, chosen: Array) -> "Graph":
        return Graph(np.ascontiguousarray(self.ends[:, chosen]), self.sizes)

    def degrees(self) -> Array:
        return np.bincount(self.ends.ravel(), minlength=self.n_rows)

    def best(self, scores: Array, floor: float = -np.inf) -> Array:
        """Return each row's highest score."""
        best = np.full(self.n_rows, floor, scores.dtype)
        for rows in self.ends:
            np.maximum.at(best, rows, scores)
        return best

    def rivals(self, scores: Array, floor: float = -np.inf) -> Array:
        """Return the highest score among the other pairs of each end."""
        best, second = self.best(scores, floor), np.full(self.n_rows, floor, scores.dtype)
        is_best = scores >= best[self.ends]
        for rows, is_top in zip(self.ends, is_best, strict=True):
            np.maximum.at(second, rows[~is_top], scores[~is_top])
        is_tied = np.bincount(self.ends[is_best], minlength=self.n_rows) > 1
        second[is_tied] = best[is_tied]
        return np.where(is_best, second[self.ends], best[self.ends])


def compete(
    graph: Graph, log_odds: Array, tolerances: Array, is_taken: Array | None = None
) -> Array:
    """Return what the other candidates of each end add to a pair's log odds, which is at most 0.

    ``tolerances`` has an entry for each end, and ``is_taken`` marks rows with a partner elsewhere.
    """
    # High odds are compressed, so that their order survives while their sums keep their digits.
    odds = np.exp(np.minimum(log_odds, 20 + 10 * np.tanh((log_odds - 20).clip(0) / 30), dtype="f8"))
    free, terms = np.ones(graph.ends.shape), np.zeros(graph.ends.shape)
    totals = np.zeros((2, graph.n_rows))
    contested = [end for end in (0, 1) if tolerances[end] < 1]
    for _ in range(N_SWEEPS if len(contested) == 2 else 1):
        for end in contested:
            rows, tolerance = graph.ends[end], tolerances[end]
            terms[end] = np.log1p(tolerance * odds * free[1 - end])
            totals[end] = np.bincount(rows, terms[end], graph.n_rows)
            others = (totals.sum(axis=0)[rows] - terms[end]).clip(0)
            free[end] = 1 / (1 - np.expm1(-others) * (1 / tolerance - 1))
            if is_taken is not None:
                free[end, is_taken[rows]] = tolerance
    return np.log(free)


def _keep_first(rows: Array, order: Array) -> Array:
    """Mark the pairs that remain if each row, at any of the given ends, goes to its first pair."""
    is_kept, taken = np.ones(rows.shape[1], bool), set[int]()
    is_contested = (np.bincount(rows.ravel())[rows] > 1).sum(axis=0) > 0
    for pair in order[is_contested[order]]:
        own = rows[:, pair].tolist()
        is_kept[pair] = taken.isdisjoint(own)
        taken.update(own if is_kept[pair] else ())
    return is_kept


def probabilities(
    graph: Graph, log_odds: Array, tolerances: Array, is_taken: Array | None = None
) -> Array:
    """Return each pair's probability, which is 0 only if a strict end's row is taken."""
    is_strict, final = tolerances == STRICT, log_odds.clip(-600)
    live = np.flatnonzero(log_odds > NEGLIGIBLE)
    # Copies of a row would split its probability and both lose, so they take turns.
    ties = np.unique(graph.ends[is_strict][:, live] + 1j * log_odds[live], return_inverse=True)[1]
    is_first = _keep_first(ties.reshape(is_strict.sum(), len(live)), np.arange(len(live)))
    final[live[~is_first]], live = NEGLIGIBLE, live[is_first]
    final[live] += compete(graph.part(live), log_odds[live], tolerances, is_taken).sum(axis=0)
    is_free = True if is_taken is None else ~is_taken[graph.ends[is_strict]].any(axis=0)
    return expit(final) * is_free


def accept(graph: Graph, probabilities: Array, threshold: float, is_strict: Array) -> Array:
    """Mark the pairs above the threshold, and only the likeliest for each row of a strict end."""
    is_match = probabilities > threshold
    order = np.argsort(-probabilities[is_match], kind="stable")
    is_match[is_match] = _keep_first(graph.ends[is_strict][:, is_match], order)
    return is_match


def outscored(graph: Graph, scores: Array, end: int) -> Array:
    """Mark the pairs that lose to a rival at this end, and could match if it allowed two."""
    order, loses = np.argsort(-scores, kind="stable"), np.ones(len(scores), bool)
    loses[order[np.unique(graph.ends[end, order], return_index=True)[1]]] = False
    return loses


def extra_partners(graph: Graph, scores: Array, examples: Array, known: Graph) -> Array:
    """Estimate, for each of two tables, how many further partners the row of a match has.

    Runners-up that score as high as most matches suggest them. If the known matches should then
    have had a row in common, and have none, those runners-up only look alike.
    """
    # Matches that were asked about are harder than most, and would set the level too low.
    is_best = scores >= graph.best(scores)[graph.ends]
    level = max(np.median(scores[examples]), np.median(scores[is_best.all(axis=0)]))
    is_high, n_known = scores >= level, known.ends.shape[1]
    chances = n_known**2 / max(2 * np.count_nonzero(is_high), n_known)
    # Further partners were trained on as rivals, so one that comes close is a sign of them too.
    close = (2 * level + np.median(scores)) / 3
    extras = []
    repeats = (known.degrees()[known.ends] - 1).sum(axis=1) / 2
    for end, (rows, n_repeats) in enumerate(zip(graph.ends, repeats, strict=True)):
        seen = float(outscored(graph.part(is_high), scores[is_high], end).mean())
        # A runner-up that has a better partner of its own only looks alike.
        is_unclaimed = (scores > close) & ~is_best[end] & is_best[1 - end]
        rivalled = np.isin(rows[is_high & is_best[end]], rows[is_unclaimed]).mean()
        # So many known matches would share rows, unless they were picked not to.
        most_seen, most_rivalled = (MOST_EXTRA, 0.7) if chances >= 10 else (0.15, 0.45)
        if seen > most_seen or rivalled > most_rivalled:
            extras.append(1.0)
        elif n_repeats:
            extras.append(max(seen, n_repeats / chances))
        else:  # a score from a few answers lets too many rivals through to show a few partners
            extras.append(seen * (seen > 0.05 and seen * chances < 1 and n_known > 100))
    return np.array(extras)


def find_tolerances(graph: Graph, log_odds: Array, extras: Array) -> Array:
    """Return the tolerances that admit about twice the estimated further partners."""
    tolerances = np.where(extras > MOST_EXTRA, 1, STRICT)
    likely, odds = graph.part(log_odds > 0), log_odds[log_odds > 0]
    for end in np.flatnonzero((extras > 0) & (extras <= MOST_EXTRA)).tolist():
        is_extra = outscored(likely, odds, end)
        n_admitted = 2 + int(2 * extras[end] * np.count_nonzero(~is_extra))
        ranked = np.r_[np.sort(odds[is_extra])[::-1], 0]
        tolerances[end] = max(np.exp(-ranked[min(n_admitted, len(ranked) - 1)]), 10 * STRICT)
    return tolerances
