"""LMNN over a sample of anchors, on data that is only ever scanned."""

from dataclasses import replace
from functools import partial

import numpy as np

from metriclearn._linalg import in_zeros, map_rows, squared_norms
from metriclearn._typing import Array
from metriclearn.backends.partitions import Partition, Partitions
from metriclearn.constraints import ClassRanges, remote_targets
from metriclearn.distances import PairList, starts_of
from metriclearn.linear._fit_context import FitContext, ranking_tolerance
from metriclearn.linear._prior import choose_prior
from metriclearn.linear.lmnn._pass import FromLabels, PassSolver, Settings
from metriclearn.linear.lmnn._scans import (
    Mapping,
    Offer,
    Question,
    Rows,
    Sample,
    draw_sample,
    fetch,
    find_impostors,
    find_targets,
    impostors_in,
)
from metriclearn.solvers.solution import History, Solution, relative_gap

# A scan may double the pool, or add this many rows for each anchor if that is more.
LEAST_OFFERS = 8
# A scan that need not complete the objective takes this many rows for each anchor.
NEAREST_IN_A_PARTITION = 8
# The pool may hold this many numbers, or this many rows for each anchor if that is more.
MOST_POOL_ENTRIES, MOST_ROWS_PER_ANCHOR = 2**25, 64
# The prior comes from a sample of this many more rows than there are features.
PRIOR_ROWS = 2000
NO_OFFER = Offer(np.empty(0), np.empty(0, int), np.empty(0))


def class_ranges(rows: Rows) -> ClassRanges:
    sizes = np.unique(rows.codes, return_counts=True)[1]
    return ClassRanges(np.arange(len(rows.codes)), starts_of(sizes))


def first_sample(data: Partitions, n_anchors: int, generator: np.random.Generator) -> Sample:
    n_rows = int(data.sizes.sum())
    # A few more rows cost less in memory than in scans.
    n_sampled = n_rows if n_rows <= 4 * n_anchors else PRIOR_ROWS + data.n_features
    return draw_sample(data, n_anchors, n_sampled, generator)


class Pool:
    """The rows that are held in memory: the anchors, their targets and the impostors found so far.

    The pool's triplets are some of the problem's, so a bound for them holds for all. A scan of the
    other rows completes the objective, and finds the impostors that the pool should have had.
    Solutions and starts are maps of the features.
    """

    def __init__(
        self,
        data: Partitions,
        sample: Sample,
        context: FitContext,
        settings: Settings,
    ) -> None:
        self._data, self._context, self._settings = data, context, settings
        self.history, self._was_scanned = context.history, False
        self._rows, self._origin = sample.rows, sample.means
        self._anchors = self._drawn = sample.rows.take(
            np.flatnonzero(np.isin(sample.rows.numbers, sample.anchors))
        )
        self._targets, self._n_trimmed = np.empty((0, 0), int), 0
        by_memory = MOST_POOL_ENTRIES // sample.rows.values.shape[1]
        self._most_rows = max(by_memory, MOST_ROWS_PER_ANCHOR * len(sample.anchors))

    def __len__(self) -> int:
        return len(self._rows.numbers)

    @property
    def is_whole(self) -> bool:
        return len(self) == self._data.sizes.sum()

    def _add(self, numbers: Array) -> None:
        missing = np.setdiff1d(numbers, self._rows.numbers)
        self._rows = Rows.joined([self._rows, *fetch(self._data, missing)])

    def _positions(self, numbers: Array) -> Array:
        order = np.argsort(self._rows.numbers)
        return order[np.searchsorted(self._rows.numbers, numbers, sorter=order)]

    def _mapping(self, components: Array) -> Mapping:
        used = components[: max(1, np.count_nonzero(components.any(axis=1)))]
        return partial(map_rows, components=used, origin=self._origin)

    def from_features(self, components: Array) -> Array:
        return components

    def to_features(self, factor: Array, is_last: bool) -> Array:
        return factor

    def first_map(self) -> None:
        return None

    def choose_targets(self, components: Array | None, n_neighbors: int) -> int:
        if components is None:
            scales, subspace = self._context.scales, self._context.subspace
            if subspace is None:
                components = np.diag(scales if self._settings.alpha else np.ones(len(scales)))
            else:
                is_kept = scales > 0
                components = in_zeros(
                    subspace * scales[is_kept], is_kept, len(subspace), len(scales)
                )
        mapping = partial(map_rows, components=components, origin=self._origin)
        lengths, targets = find_targets(self._data, self._drawn, mapping, n_neighbors)
        owners, places = np.nonzero(targets >= 0)
        if self._settings.trims:
            points, codes = mapping(self._drawn.values), self._drawn.codes
            is_remote = remote_targets(points, lengths[owners, places], codes[owners])
            targets[owners[is_remote], places[is_remote]] = -1
        active = np.flatnonzero(targets[:, 0] >= 0)
        self._anchors, self._targets = self._drawn.take(active), targets[active]
        self._add(np.union1d(self._anchors.numbers, self._targets[self._targets >= 0]))
        if self._was_scanned:
            self._drop_distant_rows(components)
        self._n_trimmed = len(owners) - int(np.count_nonzero(targets >= 0))
        return self._n_trimmed

    def _drop_distant_rows(self, components: Array) -> None:
        """Keep the anchors, the targets and the near impostors. Scans will see the other rows."""
        needed = self._positions(
            np.union1d(self._anchors.numbers, self._targets[self._targets >= 0])
        )
        pooled = Partition(0, self._rows.values, self._rows.codes)
        offer = impostors_in(self._question(components, None), pooled, (needed, len(self)))
        self._rows = self._rows.take(np.union1d(needed, self._worth_keeping(offer).numbers))

    def _worth_keeping(self, offer: Offer) -> Offer:
        """Limit the rows just beyond the margin, which are very many in many dimensions."""
        n_impostors = int(np.count_nonzero(offer.nearness < 1))
        return offer.best(n_impostors + max(n_impostors // 4, len(self._targets)))

    def _solve(self, start: Array | None, tol: float, max_iter: int) -> Solution:
        """Solve the problem that has only the pool's rows."""
        context = self._context._replace(X=self._rows.values, history=History())
        if not self._settings.alpha and context.subspace is None:
            # A feature that the first sample holds constant counts too.
            prior = choose_prior(context.X.astype(float), "diagonal", None, context.workers)
            context = context._replace(scales=prior.scales)
        solver = PassSolver(context, self._settings._replace(max_iter=max_iter, backend="threads"))
        owners = np.repeat(self._anchors.numbers, (self._targets >= 0).sum(axis=1))
        pairs = self._positions(np.column_stack([owners, self._targets[self._targets >= 0]]))
        targets = PairList.from_sorted(pairs, len(self))
        supervision = FromLabels(targets, class_ranges(self._rows), self._n_trimmed)
        first = None if start is None else solver.from_features(start)
        solution = solver.solve(supervision, first, tol)
        return replace(solution, factor=solver.components(solution.factor))

    def _question(self, components: Array, most_per_anchor: int | None) -> Question:
        mapping, is_target = self._mapping(components), self._targets >= 0
        points, reaches = mapping(self._anchors.values), np.full(self._targets.shape, -np.inf)
        targets = mapping(self._rows.take(self._positions(self._targets[is_target])).values)
        reaches[is_target] = self._settings.margin + squared_norms(
            targets - points[is_target.nonzero()[0]]
        )
        return Question(mapping, points, self._anchors.codes, reaches, most_per_anchor)

    def _scan(self, components: Array, most_per_anchor: int | None) -> Offer:
        question = self._question(components, most_per_anchor)
        size = min(max(LEAST_OFFERS * len(question.points), len(self)), self._most_rows - len(self))
        self._was_scanned = True
        offer = find_impostors(self._data, question, np.sort(self._rows.numbers), max(size, 0))
        return self._worth_keeping(offer)

    def _approach(self, start: Array | None, tol: float, max_iter: int) -> Solution:
        """Solve for the pool, and take in the nearest impostors under that solution."""
        solution = self._solve(start, tol, max_iter)
        self._add(self._scan(solution.factor, NEAREST_IN_A_PARTITION).numbers)
        self.history.skip(solution.n_iter)
        return solution

    def solve(self, start: Array | None, tol: float, is_last: bool) -> Solution:
        """Before the last pass, a map need only rank neighbours, and one scan is enough."""
        max_iter = self._settings.max_iter
        if is_last or self.is_whole:
            return self._certify(start, tol, max_iter)
        solution = self._solve(self._approach(start, tol, max_iter).factor, tol, max_iter)
        self.history.end_pass(solution.n_iter)
        return solution

    def _certify(self, start: Array | None, tol: float, max_iter: int) -> Solution:
        """Alternate solves and scans until the gap over all rows is at most ``tol``."""
        if not (self.is_whole or self._was_scanned):
            start = self._approach(start, ranking_tolerance(tol), max_iter).factor
        # Precision is wasted while the pool lacks much, and a little of tol is left for that.
        aim, n_iter = tol if self.is_whole else max(tol / 2, min(0.05, 5 * tol)), 0
        while True:
            inner = self._solve(start, aim, max_iter - n_iter)
            n_iter, start = n_iter + max(inner.n_iter, 1), inner.factor
            offer = NO_OFFER if self.is_whole else self._scan(inner.factor, None)
            objective = inner.objective + self._settings.push_weight * offer.hinge
            # Without a bound, the solver has at least met its aim by a first-order estimate.
            is_convex = not np.isnan(inner.gap)
            gap = relative_gap(objective, inner.objective * (1 - (inner.gap if is_convex else aim)))
            converged = gap <= tol * (1 + 1e-12) and (is_convex or inner.converged)
            gap = gap if is_convex and self._context.subspace is None else np.nan
            self.history.record(n_iter, objective, gap)
            is_full = offer.hinge > 0 and len(offer.numbers) == 0
            is_stuck = not inner.converged and offer.hinge == 0
            if converged or is_full or is_stuck or n_iter >= max_iter:
                break
            self._add(offer.numbers)
            aim = max(tol / 2, min(aim, 1 - inner.objective / (objective or 1)) / 5)
        self.history.end_pass(n_iter)
        obstacle = f"reached its limit of {self._most_rows:,} rows in memory" if is_full else None
        return replace(
            inner,
            objective=objective,
            gap=gap,
            converged=converged,
            n_iter=n_iter,
            obstacle=obstacle,
        )
