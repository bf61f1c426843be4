"""The other classical learners, each against an independent statement of its problem."""

import re
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import eigh
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor

from metriclearn import ITML, LFDA, LSML, MLKR, NCA, RCA, SCML, SDML, Covariance
from metriclearn._threads import Workers
from metriclearn.constraints import pairs_from_labels, triplets_from_labels
from metriclearn.objectives.soft_neighbors import SoftNeighborError
from tests.support import assert_same_metric, blobs, seeds, small_problem

PRIOR = np.array([[1.0, 0.2, 0], [0.2, 0.5, 0.1], [0, 0.1, 2]])


def squares(A, X, pairs):
    differences = X[pairs[:, 0]] - X[pairs[:, 1]]
    return cp.sum(cp.multiply(differences @ A, differences), axis=1)


def divergence(A, prior=PRIOR):
    inverse = np.linalg.inv(prior)
    return cp.trace(inverse @ A) - cp.log_det(A) - np.linalg.slogdet(inverse)[1] - len(prior)


def optimum(objective, constraints=()):
    return cp.Problem(cp.Minimize(objective), list(constraints)).solve(cp.CLARABEL)


def assert_certified(model, best):
    assert model.objective_ == pytest.approx(best, rel=1e-3, abs=1e-6)
    assert model.objective_ * (1 - model.duality_gap_) <= best * (1 + 1e-5) + 1e-7


@pytest.mark.parametrize("seed", range(3))
def test_itml_reaches_the_optimum_of_the_problem_with_slack_variables(seed):
    X, y = small_problem(seed)
    pairs, same = pairs_from_labels(y, 20, random_state=seed)
    model = ITML(gamma=0.7, bounds=(2, 30), prior=PRIOR, tol=1e-5).fit_pairs(X, pairs, same)
    A, slack = cp.Variable((3, 3), PSD=True), cp.Variable(40)
    ratios = slack / np.where(same, 2, 30)
    limits = squares(A, X, pairs[same]) <= slack[:20], squares(A, X, pairs[~same]) >= slack[20:]
    best = optimum(divergence(A) + 0.7 * cp.sum(ratios - cp.log(ratios) - 1), limits)
    assert_certified(model, best)
    assert_allclose(model.get_mahalanobis_matrix(), A.value, atol=0.02 * A.value.max())


def test_itml_keeps_the_prior_in_directions_that_no_pair_spans():
    X = np.random.default_rng(0).normal(size=(4, 7))
    model = ITML(prior=np.eye(7), bounds=(1, 50)).fit_pairs(X, [[0, 1], [2, 3]], [1, 0])
    unseen = np.linalg.svd(X[[0, 2]] - X[[1, 3]])[2][2:]
    assert_allclose(unseen @ model.get_mahalanobis_matrix(), unseen, atol=0.02)


def test_an_itml_update_takes_the_last_metric_as_its_prior():
    (X, y), (later, later_y) = small_problem(0), small_problem(1)
    pairs, same = pairs_from_labels(later_y, 20, random_state=0)
    model = ITML(random_state=0).partial_fit(X, y)
    expected = ITML(prior=model.get_mahalanobis_matrix(), bounds=model.bounds_)
    expected.fit_pairs(later, pairs, same)
    assert_same_metric(model.partial_fit_pairs(later, pairs, same), expected, 1e-3)
    assert model.partial_fit_pairs(later, pairs[:1], same[:1]).converged_


def test_itml_learns_from_a_stream_in_which_a_feature_starts_constant():
    model, (X_test, y_test) = ITML(random_state=0), blobs(99, 600)
    for seed in range(6):
        X, y = blobs(seed, 60)
        model.partial_fit(X * np.r_[seed > 0, np.ones(9)], y)
    knn = KNeighborsClassifier(3).fit(model.transform(X), y)
    assert knn.score(model.transform(X_test), y_test) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_lsml_reaches_the_optimum_with_weights(seed):
    rng, (X, _) = np.random.default_rng(seed), small_problem(seed)
    listed = np.array([rng.choice(24, 4, replace=False) for _ in range(15)])
    weights = rng.uniform(0.1, 2, 15)
    model = LSML(alpha=0.5, prior=PRIOR, tol=1e-5).fit_quadruplets(X, listed, weights)
    # [√a - √c]₊² is the least (√t - √c)² over t ≥ a, which is jointly convex.
    A, raised = cp.Variable((3, 3), PSD=True), cp.Variable(15)
    far = squares(A, X, listed[:, 2:])
    means = cp.hstack([cp.geo_mean(cp.hstack([raised[t], far[t]])) for t in range(15)])
    objective = weights @ (raised + far - 2 * means) + 0.5 * divergence(A)
    assert_certified(model, optimum(objective, [raised >= squares(A, X, listed[:, :2])]))


def test_the_learner_that_the_contributing_page_adds_is_short_and_certified():
    page = (Path(__file__).parents[2] / "docs" / "contributing.md").read_text("utf-8")
    source, names = re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)[0], {"__name__": "new"}
    exec(source, names)
    X, y = small_problem(0)
    pairs, same = pairs_from_labels(y, 20, random_state=0)
    model = names["LogisticMetric"](alpha=0.5, prior=PRIOR).fit_pairs(X, pairs, same)
    A = cp.Variable((3, 3), PSD=True)
    excess = cp.multiply(np.where(same, 1, -1), squares(A, X, pairs) - 5)
    assert_certified(model, optimum(cp.sum(cp.logistic(excess)) + 0.5 * divergence(A)))
    assert model.duality_gap_ <= model.tol
    assert source.count("\n") < 60


@pytest.mark.parametrize("sparsity", [0.02, 0.3])
def test_sdml_reaches_the_optimum(sparsity):
    X, y = small_problem(0)
    pairs, same = pairs_from_labels(y, 20, random_state=0)
    model = SDML(balance=1e-3, sparsity=sparsity, prior=PRIOR, tol=1e-7).fit_pairs(X, pairs, same)
    A = cp.Variable((3, 3), PSD=True)
    signed = np.where(same, 1, -1) @ squares(A, X, pairs)
    optimum(
        divergence(A) + 1e-3 * signed + sparsity * cp.sum(cp.abs(cp.multiply(A, 1 - np.eye(3))))
    )
    assert_allclose(model.get_mahalanobis_matrix(), A.value, atol=2e-3)


@given(seeds)
def test_sdml_is_positive_definite_on_unscaled_data(seed):
    X, y = small_problem(seed, n_features=5, apart=5)
    A = SDML(random_state=0).fit(1e3 * X, y).get_mahalanobis_matrix()
    assert np.linalg.eigvalsh(A).min() > 0


def test_sdml_lowers_a_balance_that_has_no_minimum():
    with pytest.warns(UserWarning, match="outweigh the prior"):
        model = SDML(balance=50.0).fit(*small_problem(0, apart=5))
    assert np.linalg.eigvalsh(model.get_mahalanobis_matrix()).min() > 0


@pytest.mark.parametrize("given_basis", [False, True])
def test_scml_reaches_the_optimum_of_its_linear_program(given_basis):
    X, y = small_problem(0, apart=2)
    triplets = triplets_from_labels(y, 60, random_state=0)
    basis = np.random.default_rng(0).normal(size=(12, 3)) if given_basis else None
    model = SCML(beta=0.05, basis=basis, tol=5e-4, random_state=0).fit_triplets(X, triplets)
    near, far = (((X[triplets[:, 0]] - X[triplets[:, s]]) @ model.basis_.T) ** 2 for s in (1, 2))
    w = cp.Variable(len(model.basis_), nonneg=True)
    assert_certified(model, optimum(cp.sum(cp.pos(1 + (near - far) @ w)) / 60 + 0.05 * cp.sum(w)))
    composed = model.basis_.T * model.weights_ @ model.basis_
    assert_allclose(model.get_mahalanobis_matrix(), composed, atol=1e-9)


def soft_error(L, X, y, is_regression):
    exponents = -cdist(X @ L.T, X @ L.T, "sqeuclidean")
    np.fill_diagonal(exponents, -np.inf)
    picks = softmax(exponents, axis=1)
    return np.sum((picks @ y - y) ** 2) if is_regression else picks[y[:, None] != y].sum()


@settings(max_examples=10)
@given(seed=seeds)
@pytest.mark.parametrize("is_regression", [False, True])
def test_the_soft_neighbour_error_matches_the_formula_and_its_differences(is_regression, seed):
    X, y = small_problem(seed, n_rows=20 + seed % 300)
    L, direction = np.random.default_rng(seed).normal(0, 0.5, (2, 2, 3))
    value, gradient = SoftNeighborError(X, y, is_regression, Workers())(L)
    up, down = (soft_error(L + step * direction, X, y, is_regression) for step in (1e-6, -1e-6))
    assert value == pytest.approx(soft_error(L, X, y, is_regression))
    assert np.vdot(2 * L @ gradient, direction) == pytest.approx((up - down) / 2e-6, 1e-4, 1e-6)


@settings(max_examples=10)
@given(seed=seeds, sharpness=st.sampled_from([0.3, 3, 10]))
@pytest.mark.parametrize("is_regression", [False, True])
def test_float32_drops_only_neighbours_that_do_not_count(is_regression, seed, sharpness):
    X, y = small_problem(seed, n_rows=300)
    L = sharpness * np.diag(1 / X.std(axis=0))
    (value, gradient), (exact, exact_gradient) = (
        SoftNeighborError(X - X.mean(axis=0), y, is_regression, Workers(), dtype)(L)
        for dtype in (np.float32, np.float64)
    )
    assert value == pytest.approx(exact, rel=1e-3)
    assert np.linalg.norm(gradient - exact_gradient) <= 0.01 * np.linalg.norm(exact_gradient)


@pytest.mark.parametrize("learner", [NCA, MLKR])
def test_without_a_prior_the_objective_is_the_published_one_and_falls(learner):
    X, y = small_problem(0, n_rows=90)
    model = learner(alpha=0, n_components=2).fit(X, y)
    literal = soft_error(model.components_, X, y, learner is MLKR)
    assert model.objective_ == pytest.approx(literal / (y.var() if learner is MLKR else 1), 1e-6)
    assert model.objective_ < 0.9 * model.history_[0]["objective"]


def test_float32_steps_reach_the_objective_of_float64():
    X, y = blobs(0, 600)
    rough, precise = (NCA(tol=tol).fit(X, y).objective_ for tol in (1e-4, 1e-5))
    assert rough == pytest.approx(precise, rel=0.01)


def test_mlkr_finds_the_features_of_a_continuous_target():
    X = np.random.default_rng(0).normal(size=(600, 8)) * 10.0 ** np.arange(8)
    y = np.sin(2 * X[:, 0]) + X[:, 1] / 10
    mapped = MLKR().fit(X[:300], y[:300]).transform(X)
    assert KNeighborsRegressor().fit(mapped[:300], y[:300]).score(mapped[300:], y[300:]) > 0.9


@pytest.mark.parametrize(("loud", "prior"), [(0, "isotropic"), (1, "diagonal")])
def test_mlkr_keeps_the_given_units_only_where_they_predict_better(loud, prior):
    X = np.random.default_rng(0).normal(size=(200, 10))
    X[:, loud] *= 100
    assert MLKR().fit(X, X[:, 0]).prior_ == prior


@pytest.mark.parametrize("y", [np.ones(24), ["a", "b"] * 12, np.full(24, np.nan), None])
def test_mlkr_refuses_a_target_that_is_not_varying_numbers(y):
    with pytest.raises(ValueError, match="y"):
        MLKR().fit(small_problem(0)[0], y)


@given(seeds)
def test_lfda_matches_the_literal_scatters(seed):
    X, y = small_problem(seed, n_rows=31)
    alike, sizes, distances = y[:, None] == y, np.bincount(y)[y], cdist(X, X)
    widths = np.sort(np.where(alike, distances, np.inf))[:, 3]
    affinity = np.exp(-(distances**2) / np.outer(widths, widths))
    differences = X[:, None] - X
    within, between = (
        np.einsum("ij,ija,ijb->ab", weights, differences, differences) / 2
        for weights in (
            alike * affinity / sizes,
            np.where(alike, affinity * (1 / 31 - 1 / sizes), 1 / 31),
        )
    )
    values, vectors = eigh(between, within)
    model = LFDA(3, shrinkage=0, prior="isotropic", n_components=2).fit(X, y)
    expected = vectors[:, 1:] * values[1:] @ vectors[:, 1:].T
    assert_allclose(model.get_mahalanobis_matrix(), expected, atol=1e-7 * expected.max())
    rows = model.set_params(embedding="orthonormalized").fit(X, y).components_
    assert_allclose(rows @ rows.T, np.eye(2), atol=1e-9)


@given(seeds)
def test_rca_and_covariance_invert_their_covariances(seed):
    X, _ = small_problem(seed)
    chunks = np.arange(24) // 3 - 1
    centred = np.vstack([X[chunks == c] - X[chunks == c].mean(axis=0) for c in range(7)])
    model = RCA(shrinkage=0).fit_chunks(X, chunks)
    assert_allclose(model.get_mahalanobis_matrix() @ centred.T @ centred / 21, np.eye(3), atol=1e-7)
    links = [[row, row + 1] for row in range(3, 24) if row % 3 < 2]
    assert_same_metric(RCA(shrinkage=0).fit_pairs(X, links, np.ones(14)), model)
    assert_allclose(
        Covariance().fit(X).get_mahalanobis_matrix() @ np.cov(X.T), np.eye(3), atol=1e-7
    )


@pytest.mark.parametrize(
    ("learner", "method"),
    [(kind, "fit_pairs") for kind in (ITML, LSML, SDML, RCA)]
    + [(kind, "fit_triplets") for kind in (LSML, SCML)],
)
def test_weights_drop_and_repeat_constraints_and_indices_are_checked(learner, method):
    X, y = small_problem(1, apart=2)
    given = pairs_from_labels(y, 30, random_state=0)
    given = given if method == "fit_pairs" else [triplets_from_labels(y, 60, random_state=0)]
    weights = np.arange(60) % 3

    def fit(*arguments):
        model = learner(tol=1e-7, random_state=0) if learner is not RCA else RCA()
        return getattr(model, method)(X, *arguments)

    repeated = fit(*(np.repeat(part, weights, axis=0) for part in given))
    assert_same_metric(fit(*given, weights), repeated, 2e-3)
    outside = "include the index .* out of range"
    bad_indices = (given[0] - 1, outside), (given[0] + 1, outside), (given[0] / 2, "fractions")
    for bad, message in bad_indices:
        with pytest.raises(ValueError, match=message):
            fit(bad, *given[1:])
