from itertools import product

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, strategies as st
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from metriclearn import MMC
from metriclearn.constraints import pairs_from_labels
from tests.oracles import SeparationProblem
from tests.support import assert_same_metric, assert_usable, blobs, seeds, small_problem


def weighted_pairs(seed, n_pairs=60, **options):
    X, y = small_problem(seed, n_features=4, **options)
    pairs, same = pairs_from_labels(y, n_pairs, random_state=seed)
    used, pairs = np.unique(pairs, return_inverse=True)
    return X[used], pairs, same, np.random.default_rng(seed).uniform(0.2, 2, len(same))


def assert_certified(model, problem, optimum):
    assert model.converged_
    assert model.objective_ == pytest.approx(problem.value(model.components_), rel=1e-7)
    assert problem.spread(model.get_mahalanobis_matrix()) == pytest.approx(1)
    assert 0 <= model.duality_gap_ <= model.tol
    assert model.objective_ * (1 - model.duality_gap_) <= optimum * (1 + 1e-6)
    assert model.objective_ >= optimum * (1 - 1e-6)


@pytest.mark.parametrize(
    ("alpha", "squared", "diagonal"), list(product([0, 0.2, 5], [False, True], [False, True]))
)
@pytest.mark.parametrize("n_pairs", [40, 150])  # differences are stored only while they are few
def test_both_solvers_reach_the_optimum_of_an_independent_model(alpha, squared, diagonal, n_pairs):
    data = weighted_pairs(0, n_pairs)
    options = {"alpha": alpha, "squared": squared, "diagonal": diagonal}
    problem = SeparationProblem(*data, **options)
    optimum = problem.optimum()
    for solver in ("projected_gradient", "cvxpy"):
        model = MMC(solver=solver, tol=1e-5, prior="diagonal", **options).fit_pairs(*data)
        assert_certified(model, problem, optimum)


@given(seeds, st.sampled_from([0, 0.01, 1]), st.booleans(), st.sampled_from([0.3, 1e-3]))
def test_the_reported_bound_is_true(seed, alpha, diagonal, tol):
    data = weighted_pairs(seed)
    problem = SeparationProblem(*data, alpha=alpha, diagonal=diagonal)
    model = MMC(alpha=alpha, diagonal=diagonal, tol=tol, prior="diagonal").fit_pairs(*data)
    assert_certified(model, problem, problem.optimum())


def test_the_squared_form_is_the_top_generalised_eigenvector():
    X, pairs, same, _ = weighted_pairs(1)
    differences = X[pairs[:, 0]] - X[pairs[:, 1]]
    scatters = [differences[kind].T @ differences[kind] for kind in (~same, same)]
    model = MMC(alpha=0, squared=True).fit_pairs(X, pairs, same)
    assert model.objective_ == pytest.approx(1 / scipy.linalg.eigvalsh(*scatters)[-1])
    assert np.linalg.matrix_rank(model.components_) == 1


def test_the_default_keeps_full_rank():
    assert np.linalg.matrix_rank(MMC().fit(*blobs()).components_) == 10


def test_the_diagonal_form_weighs_each_feature_in_place():
    X, y = blobs()
    L = MMC(diagonal=True).fit(X, y).components_
    assert np.array_equal(L, np.diag(np.diag(L)))
    kept = MMC(diagonal=True, n_components=2).fit(X, y).components_
    assert sorted(np.nonzero(kept)[1]) == [0, 1]


@pytest.mark.parametrize("diagonal", [False, True])
def test_dropping_components_gives_up_the_gap_but_keeps_the_constraint(diagonal):
    data = weighted_pairs(2)
    model = MMC(n_components=1, diagonal=diagonal).fit_pairs(*data)
    problem = SeparationProblem(*data)
    assert np.isnan(model.duality_gap_)
    assert model.objective_ == pytest.approx(problem.value(model.components_))
    assert problem.spread(model.get_mahalanobis_matrix()) == pytest.approx(1)


@pytest.mark.parametrize("diagonal", [False, True])
def test_a_feature_in_which_no_similar_pair_differs_makes_the_optimum_zero(diagonal):
    X, y = small_problem(0)
    X = np.column_stack([X, y == 0])
    pairs, same = pairs_from_labels(y)
    model = MMC(alpha=0, diagonal=diagonal).fit_pairs(X, pairs, same)
    assert model.objective_ == model.duality_gap_ == 0
    assert SeparationProblem(X, pairs, same).value(model.components_) < 1e-20


def test_it_helps_k_means_among_noisy_features():
    X, y = blobs()
    k_means = KMeans(3, n_init=10, random_state=0)
    assert adjusted_rand_score(y, k_means.fit_predict(X)) < 0.2
    assert adjusted_rand_score(y, k_means.fit_predict(MMC().fit_transform(X, y))) > 0.9


def test_every_spelling_of_pair_labels_gives_the_same_metric():
    X, pairs, same, _ = weighted_pairs(0)
    expected = MMC().fit_pairs(X, pairs, same)
    for spelling in (same.astype(int), np.where(same, 1.0, -1.0), same.tolist()):
        assert_same_metric(MMC().fit_pairs(X, pairs, spelling), expected, 0)


def test_a_pair_of_weight_0_is_dropped_and_one_of_weight_2_is_repeated():
    X, y = blobs()
    pairs, same = pairs_from_labels(y, 60, random_state=0)
    weights = np.arange(120) % 3
    repeated = MMC().fit_pairs(X, np.repeat(pairs, weights, axis=0), np.repeat(same, weights))
    assert_same_metric(MMC().fit_pairs(X, pairs, same, weights), repeated)


def test_a_dissimilar_pair_of_identical_rows_is_skipped_with_a_warning():
    X, pairs, same, _ = weighted_pairs(0)
    X = np.vstack([X, X[0]])
    with pytest.warns(UserWarning, match="Skipped 1 dissimilar"):
        model = MMC().fit_pairs(X, [*pairs, (0, len(X) - 1)], [*same, False])
    assert_same_metric(model, MMC().fit_pairs(X, pairs, same))


@pytest.mark.parametrize("alpha", [0, 1])
def test_one_pair_of_each_kind_is_enough(alpha):
    X = blobs()[0]
    assert_usable(MMC(alpha=alpha).fit_pairs(X, [[0, 3], [0, 1]], [True, False]), X)


@pytest.mark.parametrize(
    ("pairs", "same", "weights", "message"),
    [
        ([[0, row] for row in range(1, 150)], [1] * 149, None, "link every row"),
        ([[0, 1], [2, 3]], [-1, -1], None, "No similar pair"),
        ([[0, 1], [2, 3]], [1, 0], [0, 1], "No similar pair"),
        ([[0, 1], [2, 2]], [1, 0], None, "identical rows"),
        ([[0, -1], [2, 3]], [1, 0], None, "index -1"),
        ([[0, 150], [2, 3]], [1, 0], None, "index 150"),
        ([[0, 0.5], [2, 3]], [1, 0], None, "fractions"),
        ([[0, np.nan], [2, 3]], [1, 0], None, "NaN"),
        (np.zeros((2, 2, 10)), [1, 0], None, "row indices"),
        ([[0, 1], [2, 3]], [1, 2], None, "same must hold"),
        ([[0, 1], [2, 3], [4, 5]], [1, 0, -1], None, "same must hold"),
        ([[0, 1], [2, 3]], ["yes", "no"], None, "same must hold"),
        ([[0, 1], [2, 3]], [1], None, "label for each"),
        ([[0, 1], [2, 3]], [1, 0], [1, -1], "negative"),
        ([[0, 1], [2, 3]], [1, 0], [1, np.inf], "finite"),
        ([[0, 1], [2, 3]], [1, 0], [1], "one weight for each"),
    ],
)
def test_bad_pairs_are_named(pairs, same, weights, message):
    with pytest.raises(ValueError, match=message):
        MMC().fit_pairs(blobs()[0], pairs, same, weights)


def test_cvxpy_refuses_a_large_problem():
    X = np.random.default_rng(0).normal(size=(400, 60))
    with pytest.raises(ValueError, match=r"too large.*solver='auto'"):
        MMC(solver="cvxpy").fit(X, np.arange(400) % 2)


def test_from_labels_it_solves_again_on_each_rows_nearest_pairs():
    X, y = small_problem(0, n_rows=60)
    options = {"prior": "diagonal", "tol": 1e-9}
    distances = MMC(n_neighbors=None, **options).fit(X, y).pairwise_distances(X)
    np.fill_diagonal(distances, np.inf)
    kinds = y[:, None] == y, y[:, None] != y
    nearest = np.concatenate([np.where(kind, distances, np.inf).argsort()[:, :4] for kind in kinds])
    pairs = np.column_stack([np.tile(np.repeat(np.arange(60), 4), 2), nearest.ravel()])
    expected = MMC(**options).fit_pairs(X, pairs, np.arange(480) < 240)
    assert_same_metric(MMC(n_neighbors=4, **options).fit(X, y), expected, 1e-3)
