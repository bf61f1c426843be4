"""Kernel ridge regression whose time and memory grow in proportion to the rows.

A small table is solved exactly. A large one gets the partially independent conditional
approximation of Snelson and Ghahramani (2007): landmarks carry the broad trend, and each block of
nearby rows fits what they leave over.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_solve
from sklearn.cluster import KMeans

from metriclearn._kernels.triangular import inverse_factor
from metriclearn._linalg import squared_norms
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array
from metriclearn.kernel_machine._ridge import GroupBlocks, Kernel, Targets, lower_factor

N_LANDMARKS = 1500
BLOCK_SIZE = 1500
# A block has room for this many times the rows of an average cell, and fills up from next door.
OVERLAP = 2
CHUNK = 1024


def _nearest_centres(points: Array, centres: Array) -> tuple[Array, Array]:
    """Return each point's cell, and its squared distance to the centre less its squared norm."""
    cells, least = np.empty(len(points), np.intp), np.empty(len(points))
    for rows in row_blocks(len(points), CHUNK):
        table = squared_norms(centres) - 2 * points[rows] @ centres.T
        cells[rows], least[rows] = table.argmin(axis=1), table.min(axis=1)
    return cells, least


@dataclass(frozen=True)
class KernelMachine:
    """For each cell of the space, a weighted sum of kernels at some of the training rows.

    ``supports`` has the rows of each cell, and ``coefficients`` their weights for each output.
    """

    kernel: Kernel
    mean: Array
    centres: Array
    supports: Array
    coefficients: Array

    def _members(self, queries: Array) -> list[tuple[int, Array]]:
        cells = _nearest_centres(queries, self.centres)[0]
        return [(cell, np.flatnonzero(cells == cell)) for cell in np.unique(cells)]

    def regions(self, queries: Array) -> list[tuple[Array, Array]]:
        """Return the queries of each cell, and the training rows whose kernels predict them."""
        return [(rows, np.unique(self.supports[cell])) for cell, rows in self._members(queries)]

    def predict(self, points: Array, queries: Array, workers: Workers) -> Array:
        """``points`` are the embeddings of the training rows, which the machine does not keep."""
        scores = np.empty((len(queries), len(self.mean)))

        def predict_chunk(chunk: tuple[int, Array]) -> None:
            cell, rows = chunk
            supports = points[self.supports[cell]].astype(np.float64)
            similarities = self.kernel(queries[rows].astype(np.float64), supports)
            scores[rows] = self.mean + similarities @ self.coefficients[cell]

        members = self._members(queries)
        workers.map(
            predict_chunk,
            [(cell, rows[part]) for cell, rows in members for part in row_blocks(len(rows), CHUNK)],
        )
        return scores


def _solve(gram: Array, values: Array, units: Array) -> tuple[Array, Array]:
    """Return the coefficients, and the last rows' residuals with each of their ``units`` left out.

    The factor's last diagonal block gives that of the inverse.
    """
    factor = lower_factor(gram)
    coefficients = cho_solve((factor, True), values, check_finite=False)
    if not (n_held := len(units)):
        return coefficients, coefficients[:0]
    root = inverse_factor(factor[-n_held:, -n_held:])
    if units.max() + 1 == n_held:
        return coefficients, coefficients[-n_held:] / squared_norms(root.T)[:, None]
    return coefficients, GroupBlocks(root.T @ root, units).solve(coefficients[-n_held:])


def fit_exactly(
    points: Array, targets: Targets, kernel: Kernel, held: Array
) -> tuple[KernelMachine, Array]:
    """Return the machine, and for each row of ``held`` the prediction from all other rows.

    With groups, ``held`` holds whole groups, and the prediction is from all other groups.
    """
    order = np.r_[np.setdiff1d(np.arange(len(points)), held), held]
    ordered = targets.take(order)
    mean = np.average(ordered.values, axis=0, weights=ordered.weights)
    gram = kernel.gram(points[order], ordered)
    coefficients, residuals = _solve(gram, ordered.values - mean, targets.take(held).units())
    centre = np.zeros((1, points.shape[1]))
    machine = KernelMachine(kernel, mean, centre, order[None], coefficients[None])
    return machine, targets.values[held] - residuals


def predict_without(
    points: Array, targets: Targets, kernel: Kernel, left_out: list[Array], workers: Workers
) -> Array:
    """Predict the first row of each set in ``left_out`` from the rows outside that set."""
    root = inverse_factor(lower_factor(kernel.gram(points, targets)))
    inverse = root.T @ root
    mean = np.average(targets.values, axis=0, weights=targets.weights)
    coefficients = inverse @ (targets.values - mean)

    def predict(rows: Array) -> Array:
        residuals = np.linalg.solve(inverse[np.ix_(rows, rows)], coefficients[rows])
        return targets.values[rows[0]] - residuals[0]

    return np.array(workers.map(predict, left_out))


def row_weights(
    points: Array, targets: Targets, kernel: Kernel, queries: Array, rows: Array
) -> Array:
    """Return the weight of some ``rows`` for each query, in the exact machine of the points.

    A prediction is a weighted sum of the targets, with the mean taking what weight is left.
    """
    points = points.astype(np.float64)
    factor, weights = lower_factor(kernel.gram(points, targets)), np.empty(rows.shape)
    for part in row_blocks(len(queries), CHUNK):
        every = cho_solve((factor, True), kernel(queries[part], points).T, check_finite=False)
        weights[part] = np.take_along_axis(every.T, rows[part], axis=1)
    return weights


def _blocks(
    points: Array, size: int, generator: np.random.Generator
) -> tuple[Array, Array, list[Array]]:
    """Return the centres, each row's cell, and for each cell the rows within or nearest to it."""
    n_cells = -(-OVERLAP * len(points) // size)
    sample = points[generator.choice(len(points), min(100 * n_cells, len(points)), replace=False)]
    sample = np.unique(sample, axis=0).astype(np.float64)
    clusters = KMeans(min(n_cells, len(sample)), init="random", max_iter=10, random_state=0)
    centres = clusters.fit(sample).cluster_centers_.astype(points.dtype)
    cells, least = _nearest_centres(points, centres)
    luck, blocks = generator.random(len(points)), []
    for part in row_blocks(len(centres), 32):
        excess = squared_norms(centres[part])[:, None] - 2 * centres[part] @ points.T - least
        for cell, beyond in enumerate(excess, part.start):
            # A cell that overflows its block keeps a random sample of its rows.
            blocks.append(
                np.argpartition(np.where(cells == cell, -1 - luck, beyond), size - 1)[:size].copy()
            )
    return centres, cells, blocks


def fit_in_blocks(
    points: Array,
    targets: Targets,
    kernel: Kernel,
    held: Array,
    generator: np.random.Generator,
    workers: Workers,
    block_size: int | None = None,
) -> tuple[KernelMachine, Array]:
    """Approximate :func:`fit_exactly`.

    The rows of ``held`` take no part in the broad trend, unless they are all the rows.
    """
    values, weights, units = targets.values, targets.weights, targets.units()
    # In the trend, a group's term counts as noise that does not average out over its rows.
    noises = kernel.ridge / weights + kernel.group_variance * np.bincount(units)[units]
    mean = np.average(values, axis=0, weights=weights)
    is_held = np.isin(np.arange(len(points)), held)
    others = np.flatnonzero(~is_held | is_held.all())
    landmarks = generator.choice(others, min(N_LANDMARKS, len(others)), replace=False)
    anchors = points[landmarks]
    similarities = kernel(anchors, anchors)
    np.fill_diagonal(similarities, 1.001)
    whitening = inverse_factor(lower_factor(similarities))

    def features(rows: Array) -> Array:
        return kernel(points[rows], anchors) @ whitening.T

    def normal_equations(part: slice) -> tuple[Array, Array]:
        left, right = np.zeros((len(anchors),) * 2), np.zeros((len(anchors), len(mean)))
        for chunk in row_blocks(part.stop - part.start, 2 * CHUNK):
            rows = others[part][chunk]
            mapped = features(rows)
            noise = noises[rows].astype(mapped.dtype) + np.maximum(1 - squared_norms(mapped), 0)
            mapped /= np.sqrt(noise)[:, None]
            left += mapped.T @ mapped
            right += mapped.T @ ((values[rows] - mean) / np.sqrt(noise)[:, None])
        return left, right

    parts = row_blocks(len(others), max(2 * CHUNK, len(others) // 8 + 1))
    lefts, rights = zip(*workers.map(normal_equations, parts), strict=True)
    trend = _solve(sum(lefts, np.eye(len(anchors))), np.sum(rights, axis=0), units[:0])[0]
    centres, cells, blocks = _blocks(points, min(block_size or BLOCK_SIZE, len(points)), generator)
    left_out = np.full(values.shape, np.nan, np.float32)

    def fit_block(cell: int) -> tuple[Array, Array]:
        rows = blocks[cell]
        is_last = np.isin(units[rows], units[rows[is_held[rows] & (cells[rows] == cell)]])
        rows, last = rows[np.argsort(is_last, kind="stable")], rows[is_last]
        mapped = features(rows)
        gram = kernel.gram(points[rows], targets.take(rows)) - mapped @ mapped.T
        remainder = (values[rows] - mean - mapped @ trend).astype(gram.dtype)
        local, residuals = _solve(gram, remainder, targets.take(last).units())
        is_own = cells[last] == cell
        left_out[last[is_own]] = (values[last] - residuals)[is_own]
        broad = whitening.T @ (trend - mapped.T @ local)
        return np.r_[landmarks, rows], np.vstack([broad, local]).astype(np.float32)

    supports, coefficients = zip(*workers.map(fit_block, range(len(blocks))), strict=True)
    machine = KernelMachine(kernel, mean, centres, np.array(supports), np.array(coefficients))
    unused = held[np.isnan(left_out[held, 0])]
    # The blocks may hold such a row's group, so it gets the trend alone if it has one.
    is_alone = np.bincount(units)[units[unused]] == 1
    left_out[unused[is_alone]] = machine.predict(points, points[unused[is_alone]], workers)
    if not is_alone.all():
        left_out[unused[~is_alone]] = mean + features(unused[~is_alone]) @ trend
    return machine, left_out[held]
