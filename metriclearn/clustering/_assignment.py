"""k-means of weighted points, some pairs of which must be in different clusters."""

import numpy as np
from scipy import sparse
from scipy.optimize import LinearConstraint, milp

from metriclearn._linalg import squared_norms
from metriclearn._typing import Array
from metriclearn.clustering._cells import means_by
from metriclearn.constraints import Answers, name_pairs

MOST_ROUNDS, MOST_SECONDS = 30, 20


def _assign_greedily(costs: Array, rivals: dict[int, Array]) -> Array:
    """Give each point its cheapest cluster that no earlier rival has, if there is one."""
    labels = costs.argmin(axis=1)
    labels[list(rivals)], row = -1, np.zeros(costs.shape[1] + 1)
    for point, others in rivals.items():
        row[:-1] = costs[point]
        row[labels[others]] = np.inf
        labels[point] = row[:-1].argmin()
    return labels


def _assign_exactly(costs: Array, apart: Array) -> Array | None:
    """Solve for the cheapest assignment that parts every pair, as an integer program."""
    (n_points, n_clusters), ends = costs.shape, apart.ravel()
    pairs = sparse.csr_array(
        (np.ones(len(ends)), (np.arange(len(ends)) // 2, ends)), (len(apart), n_points)
    )
    constraints = [
        LinearConstraint(sparse.kron(sparse.eye(n_points), np.ones((1, n_clusters))), 1, 1),
        LinearConstraint(sparse.kron(pairs, sparse.eye(n_clusters)), 0, 1),
    ]
    prices = costs.ravel() / (costs.mean() or 1)
    options = {"time_limit": MOST_SECONDS, "mip_rel_gap": 0.01}
    result = milp(prices, constraints=constraints, integrality=1, bounds=(0, 1), options=options)
    return None if result.x is None else result.x.reshape(costs.shape).argmax(axis=1)


def _fill_empty_clusters(labels: Array, costs: Array) -> None:
    for cluster in np.setdiff1d(np.arange(costs.shape[1]), labels):
        if (has_company := np.bincount(labels)[labels] > 1).any():
            own = np.take_along_axis(costs, labels[:, None], 1)[:, 0]
            labels[np.where(has_company, own, -1).argmax()] = cluster


def _cluster_apart(
    points: Array,
    weights: Array,
    apart: Array,
    n_clusters: int,
    n_init: int,
    generator: np.random.Generator,
) -> Array | None:
    """Return the labels of the best start, or None if no labels are found that part every pair."""
    graph = sparse.csr_array((np.ones(len(apart)), tuple(apart.T)), (len(points),) * 2)
    graph = (graph + graph.T).tocsr()
    heaviest = np.argsort(-weights, kind="stable")
    rivals = {
        point: graph.indices[graph.indptr[point] : graph.indptr[point + 1]]
        for point in heaviest[np.diff(graph.indptr)[heaviest] > 0]
    }

    norms = squared_norms(points := points - points.mean(axis=0))

    def descend() -> tuple[float, Array, Array]:
        centres = points[[generator.choice(len(points), p=weights / weights.sum())]]
        squares = np.full(len(points), np.inf)
        for _ in range(n_clusters - 1):
            squares = np.minimum(squares, squared_norms(points - centres[-1]))
            odds = weights * squares + 1e-300
            drawn = generator.choice(len(points), p=odds / odds.sum())
            centres = np.vstack([centres, points[drawn]])
        labels = np.empty(0)
        for _ in range(MOST_ROUNDS):
            table = norms[:, None] + squared_norms(centres) - 2 * points @ centres.T
            costs = weights[:, None] * np.maximum(table, 0)
            before, labels = labels, _assign_greedily(costs, rivals)
            _fill_empty_clusters(labels, costs)
            centres = means_by(labels, points, weights, n_clusters)[0]
            if np.array_equal(labels, before):
                break
        return float(weights @ squared_norms(points - centres[labels])), labels, costs

    _, labels, costs = min((descend() for _ in range(n_init)), key=lambda outcome: outcome[0])
    if np.equal(*labels[apart.T]).any():
        involved, places = np.unique(apart, return_inverse=True)
        if (mended := _assign_exactly(costs[involved], places.reshape(-1, 2))) is None:
            return None
        labels[involved] = mended
        _fill_empty_clusters(labels, costs)
    return labels


def cluster_sets(
    points: Array,
    sets: Array,
    answers: Answers,
    n_clusters: int,
    n_init: int,
    generator: np.random.Generator,
) -> Array:
    """Label the rows so that no set is parted. A set has the number of a group that it holds."""
    groups, places = np.unique(sets, return_inverse=True)
    means, sizes = means_by(places, points, np.ones(len(points)), len(groups))
    apart = np.searchsorted(groups, answers.apart)
    if (labels := _cluster_apart(means, sizes, apart, n_clusters, n_init, generator)) is None:
        raise ValueError(_name_conflict(answers, n_clusters))
    return labels[places]


def _name_conflict(answers: Answers, n_clusters: int) -> str:
    """Name the "different" answers that remain when the groups with few rivals are set aside."""
    apart, n_before = answers.apart, -1
    while len(apart) != n_before:
        n_before = len(apart)
        apart = apart[(np.bincount(apart.ravel())[apart] >= n_clusters).all(axis=1)]
    different = answers.pairs[~answers.same]
    named = different[np.isin(answers.groups[different], apart).all(axis=1)]
    return (
        f"No way was found to keep all answers with n_clusters={n_clusters}. Raise it, or check "
        f"the answers 'different' for {name_pairs(named)}, and the answers 'same' for those rows."
    )
