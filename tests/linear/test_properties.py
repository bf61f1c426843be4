"""What must hold for every learned metric."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose

from metriclearn import LFDA, LMNN, LSML, MMC, SCML, Covariance
from tests.support import LEARNERS, PUBLISHED, assert_same_metric, build, seeds, small_problem

for_every_learner = pytest.mark.parametrize("learner", LEARNERS)
alphas = st.sampled_from([0, 0.1, 3])


def regularised(learner, alpha, **options):
    if alpha == 0:
        return build(learner, **PUBLISHED.get(learner, {}), **options)
    return build(learner, alpha=alpha, gamma=alpha, **options)


@pytest.mark.parametrize("learner", [kind for kind in LEARNERS if kind is not SCML])
@settings(max_examples=8)
@given(seeds, st.integers(1, 6), st.integers(2, 5), st.booleans())
def test_the_defaults_collapse_no_direction(learner, seed, n_features, n_classes, reduce):
    """Any map gives a pseudometric. Only one of full rank keeps distinct rows apart."""
    X, y = small_problem(seed, 30, n_features, n_classes, apart=2)
    model = build(learner, n_components=1 if reduce else None).fit(X, y)
    assert np.linalg.matrix_rank(model.components_, rtol=1e-6) == (1 if reduce else n_features)
    assert np.count_nonzero(model.pairwise_distances(X)) == 30 * 29


@pytest.mark.parametrize("learner", [kind for kind in LEARNERS if kind is not Covariance])
@settings(max_examples=4)
@given(seeds, st.integers(0, 3))
def test_the_feature_that_tells_the_classes_apart_weighs_most(learner, seed, informative):
    X, y = np.random.default_rng(seed).normal(size=(90, 4)), np.arange(90) % 3
    X[:, informative] += 3 * y
    weights = np.diag(build(learner).fit(X / X.std(axis=0), y).get_mahalanobis_matrix())
    assert weights[informative] > 1.5 * np.delete(weights, informative).mean()


@for_every_learner
@settings(max_examples=3)
@given(seeds, alphas)
def test_every_way_to_ask_for_a_distance_agrees(learner, seed, alpha):
    X, y = small_problem(seed)
    model = regularised(learner, alpha).fit(X, y)
    A, B = X[:12], X[12:]
    expected = np.linalg.norm((A - B) @ model.components_.T, axis=1)
    close = {"rtol": 1e-6, "atol": 1e-9 * expected.max()}
    metric = pickle.loads(pickle.dumps(model.get_metric()))
    assert_allclose(model.transform(X), X @ model.components_.T)
    assert_allclose(model.paired_distances(A, B), expected, **close)
    assert_allclose(np.diag(model.pairwise_distances(A, B)), expected, **close)
    assert_allclose(list(map(metric, A, B)), expected, **close)
    assert_allclose(
        ((A - B) @ model.get_mahalanobis_matrix() * (A - B)).sum(1), expected**2, **close
    )


@for_every_learner
@settings(max_examples=8)
@given(seeds, alphas)
def test_components_fall_in_variance_and_have_a_fixed_sign(learner, seed, alpha):
    X, y = small_problem(seed, n_features=5)
    model = regularised(learner, alpha).fit(X, y)
    variances = model.transform(X).var(axis=0)
    if learner is not LFDA:  # its components follow their eigenvalues
        assert (np.diff(variances) <= 1e-9 * variances[0]).all()
    assert (model.components_.max(axis=1) >= -model.components_.min(axis=1)).all()


@pytest.mark.filterwarnings("ignore:Skipped")
@for_every_learner
@settings(max_examples=8)
@given(seeds, alphas, st.booleans())
def test_row_order_does_not_matter_even_with_ties(learner, seed, alpha, tied):
    X, y = small_problem(seed, n_rows=40, n_features=4)
    X = np.round(X) if tied else X
    order = np.random.default_rng(seed).permutation(40)
    fits = (regularised(learner, alpha).fit(X[o], y[o]) for o in (order, np.arange(40)))
    assert_same_metric(*fits, 0)


# LSML and SCML sample by an order of the rows that depends on the units.
@pytest.mark.parametrize("learner", [kind for kind in LEARNERS if kind not in (LSML, SCML)])
@settings(max_examples=8)
@given(seeds)
def test_with_the_diagonal_prior_each_feature_may_have_any_unit(learner, seed):
    X, y = small_problem(seed, n_features=4)
    rng = np.random.default_rng(seed)
    converted = (X + rng.normal(0, 100, 4)) * 10 ** rng.uniform(-5, 5, 4)
    model = build(learner, prior="diagonal", tol=1e-6, max_iter=10_000)
    expected = model.fit(X, y).pairwise_distances(X)
    assert_allclose(model.fit(converted, y).pairwise_distances(converted), expected, rtol=0.02)


@pytest.mark.parametrize("learner", [LMNN, MMC])
@settings(max_examples=8)
@given(seeds)
def test_without_a_prior_rotating_the_features_keeps_the_optimum(learner, seed):
    X, y = small_problem(seed, n_features=4)
    rotation, _ = np.linalg.qr(np.random.default_rng(seed).normal(size=(4, 4)))
    model = regularised(learner, 0, tol=1e-4)
    expected = model.fit(X, y).objective_
    assert model.fit(X @ rotation, y).objective_ == pytest.approx(expected, rel=2e-4)
