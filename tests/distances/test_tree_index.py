import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from metriclearn import LMNN
from metriclearn.constraints import impostors
from metriclearn.distances import _tree_index, nearest_neighbors
from metriclearn.distances._tree_index import TreeIndex
from metriclearn.linear.lmnn import _pass
from tests.oracles import LargeMarginProblem, squared_distances
from tests.support import seeds

SHAPES = {
    "plain": lambda X, rng: X,
    "ties": lambda X, rng: np.round(X),
    "far from zero": lambda X, rng: X + 1e9,
    "tiny": lambda X, rng: X * 1e-120,
    "heavy tails": lambda X, rng: X * np.exp(4 * rng.normal(size=(len(X), 1))),
    "tight clusters": lambda X, rng: X * 1e-4 + rng.integers(2, size=X.shape),
}


@pytest.fixture
def always_a_tree(monkeypatch):
    def switch_on():
        monkeypatch.setattr(_tree_index, "FEWEST_ROWS", 1)
        monkeypatch.setattr(_tree_index, "FEWEST_PAIRS", 1)

    return switch_on


@settings(max_examples=60)
@given(
    seeds,
    st.sampled_from(list(SHAPES)),
    st.sampled_from([(1, None), (2, None), (7, None), (7, 3), (31, None)]),
    st.sampled_from([1, 65, 2100]),
    st.sampled_from([1, 4, 50]),
)
def test_the_tree_finds_what_a_full_sort_finds(seed, shape, columns, n_rows, capacity):
    rng, (n_columns, n_leading) = np.random.default_rng(seed), columns
    rows = SHAPES[shape](rng.normal(size=(n_rows + 70, n_columns)), rng)
    X, queries = rows[:n_rows], np.vstack([rows[n_rows:], rows[:1], 1e6 * rows[-1:]])
    table = squared_distances(queries, X)
    # Radii lie just beyond a reference, where rounding could lose it.
    radii = np.sort(table)[:, min(n_rows - 1, 5)] * (1 + 1e-9)
    radii[::3] = np.inf
    skipped = np.sort(rng.integers(n_rows + 1, size=(len(queries), 2)))
    skipped[::2] = 0
    index = TreeIndex(X, n_leading, np.unique(skipped[:6]))
    matches = index.search(queries, radii, capacity, skipped)
    for query, squares in enumerate(table):
        squares[slice(*skipped[query])] = np.inf
        nearest = np.argsort(squares, kind="stable")[:capacity]
        expected = nearest[squares[nearest] < radii[query]]
        found = matches.indices[query, : matches.counts[query]]
        assert_allclose(np.sort(squares[found]), squares[expected], rtol=1e-12)
        if shape in ("ties", "plain") and query + 1 < len(table):
            assert sorted(found) == sorted(expected)


def test_public_searches_are_the_same_with_a_tree(always_a_tree):
    rng = np.random.default_rng(0)
    X, y = rng.integers(6, size=(2200, 5)), np.minimum(rng.geometric(0.4, 2200), 6)

    def results():
        own, others = nearest_neighbors(X), nearest_neighbors(X, X[:300] + 0.5)
        return *own, *others, impostors(X, y, margin=0.5)

    flat = results()
    always_a_tree()
    for first, second in zip(flat, results(), strict=True):
        assert_array_equal(first, second)


@pytest.mark.parametrize("alpha", [0, 3])
def test_a_sampled_start_and_a_draft_search_leave_the_certificate_true(
    alpha, always_a_tree, monkeypatch
):
    rng, y = np.random.default_rng(0), np.arange(400) % 4
    X = rng.normal(size=(4, 12))[y] + rng.normal(size=(400, 12))
    options = {"alpha": alpha, "prior": "diagonal", "n_passes": 1}
    optimum = LMNN(tol=1e-4, **options).fit(X, y).objective_
    always_a_tree()
    monkeypatch.setattr(_pass, "_sampling_step", lambda hinge: 6)
    model = LMNN(n_jobs=1, **options).fit(X, y)
    value = LargeMarginProblem(X, y, alpha=alpha).value(model.components_)
    assert model.converged_
    assert model.objective_ == pytest.approx(value, rel=1e-9)
    assert model.objective_ * (1 - model.duality_gap_) <= optimum
    assert min(record["objective"] for record in model.history_) >= optimum * (1 - 1e-4)
    assert_array_equal(LMNN(n_jobs=2, **options).fit(X, y).components_, model.components_)
