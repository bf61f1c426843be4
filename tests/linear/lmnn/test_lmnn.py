from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits, load_wine
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning

from metriclearn import LMNN
from metriclearn.constraints import triplets_from_labels
from metriclearn.distances import nearest_neighbors
from metriclearn.linear.lmnn import _in_memory, _pass
from metriclearn.objectives import impostor_hinge, thin_margin
from tests.oracles import LargeMarginProblem, all_triplets, target_pairs
from tests.support import (
    assert_same_metric,
    blobs,
    held_out_accuracy,
    seeds,
    small_problem,
)

SOLVERS = ["lbfgs", "projected_gradient", "cvxpy"]


def one_pass(alpha=0, **options):
    return LMNN(alpha=alpha, prior="diagonal", n_passes=1, **options)


def assert_certified(model, problem, optimum):
    assert model.converged_
    assert model.objective_ == pytest.approx(problem.value(model.components_), rel=1e-7, abs=1e-9)
    assert 0 <= model.duality_gap_ <= model.tol
    assert model.objective_ * (1 - model.duality_gap_) <= optimum * (1 + 1e-6) + 1e-9
    assert model.objective_ >= optimum * (1 - 1e-6) - 1e-7


@pytest.mark.parametrize(("alpha", "seed"), list(product([0, 0.3, 10], [0, 1])))
def test_every_solver_reaches_the_optimum_of_an_independent_model(alpha, seed):
    X, y = small_problem(seed, n_rows=30, n_features=4)
    options = {"margin": 1.7, "push_weight": 0.3} if seed else {}
    problem = LargeMarginProblem(X, y, alpha=alpha, **options)
    optimum = problem.optimum()
    for solver in SOLVERS:
        assert_certified(
            one_pass(alpha, solver=solver, tol=1e-5, **options).fit(X, y), problem, optimum
        )


@given(
    seeds,
    st.sampled_from([0, 0.1, 5]),
    st.sampled_from([0.1, 1, 8]),
    st.sampled_from([0.05, 0.5, 0.95]),
    st.sampled_from([0, 1, 6]),
    st.sampled_from([0.3, 1e-2]),
    st.sampled_from(SOLVERS[:2]),
)
def test_the_reported_bound_is_true(seed, alpha, margin, push_weight, apart, tol, solver):
    X, y = small_problem(seed, n_rows=18, apart=apart)
    options = {"margin": margin, "push_weight": push_weight}
    problem = LargeMarginProblem(X, y, k=2, alpha=alpha, **options)
    model = one_pass(alpha, n_neighbors=2, tol=tol, solver=solver, **options).fit(X, y)
    assert_certified(model, problem, problem.optimum())


@pytest.mark.parametrize(("solver", "alpha"), list(product(SOLVERS, [0, 1])))
def test_weighted_triplets_reach_the_optimum(solver, alpha):
    X, y = small_problem(2)
    triplets = triplets_from_labels(y, 150, random_state=0)
    weights = np.random.default_rng(0).uniform(0.2, 3, 150)
    problem = LargeMarginProblem(X, y, alpha=alpha, triplets=triplets, weights=weights)
    model = one_pass(alpha, solver=solver, tol=1e-4).fit_triplets(X, triplets, weights)
    assert_certified(model, problem, problem.optimum())


@settings(max_examples=8)
@given(seeds, st.sampled_from([0, 0.1, 5]), st.sampled_from([0, 1, 30]), st.booleans())
def test_a_growing_factor_proves_a_true_bound_for_the_full_problem(seed, alpha, apart, is_warm):
    X, y = small_problem(seed, n_rows=24, n_features=8, apart=apart)
    problem, model = LargeMarginProblem(X, y, k=2, alpha=alpha), one_pass(alpha, n_neighbors=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_pass, "FEWEST_DIMENSIONS", 2)
        for module in (_pass, thin_margin):
            patch.setattr(module, "FIRST_RANK", 1)
        if is_warm:
            model.set_params(warm_start=True).fit(X[::-1] ** 2, y)
        assert_certified(model.fit(X, y), problem, problem.optimum())


@pytest.mark.parametrize("alpha", [0, 10])
def test_wide_rows_give_the_optimum_of_the_full_factor(monkeypatch, alpha):
    X, y = small_problem(0, n_rows=300, n_features=160, n_classes=5, apart=0.2)
    thin = one_pass(alpha).fit(X, y)
    monkeypatch.setattr(_pass, "FEWEST_DIMENSIONS", 161)
    full = one_pass(alpha).fit(X, y)
    assert full.objective_ * (1 - full.duality_gap_) <= thin.objective_
    assert thin.objective_ * (1 - thin.duality_gap_) <= full.objective_
    assert thin.objective_ * (1 - thin.tol) <= full.objective_


def test_a_growing_factor_keeps_the_directions_in_which_no_row_varies(monkeypatch):
    X, y = small_problem(0, n_rows=40, n_features=8)
    X = np.c_[X, X[:, :4] + X[:, 4:]]
    monkeypatch.setattr(_pass, "FEWEST_DIMENSIONS", 2)
    for module in (_pass, thin_margin):
        monkeypatch.setattr(module, "FIRST_RANK", 4)
    model, problem = one_pass(10, tol=0.05).fit(X, y), LargeMarginProblem(X, y, alpha=10)
    assert model.objective_ == pytest.approx(problem.value(model.components_), rel=1e-7)


def test_a_sample_of_anchors_with_no_loss_does_not_end_the_fit(monkeypatch):
    X, y = (
        np.repeat([0, 0.01, 10, 20], [4, 4, 30, 30])[:, None],
        np.repeat(range(4), [4, 4, 30, 30]),
    )
    whole = LMNN().fit(X, y)
    for module in (_pass, _in_memory):
        monkeypatch.setattr(module, "RANKING_ANCHORS", 2)
    assert LMNN().fit(X, y).objective_ == pytest.approx(whole.objective_, rel=0.01)


def test_listing_every_triplet_is_the_problem_that_fit_solves():
    X, y = small_problem(3)
    listed = one_pass(tol=1e-5).fit_triplets(X, all_triplets(target_pairs(X, y), y))
    assert listed.objective_ == pytest.approx(one_pass(tol=1e-5).fit(X, y).objective_, rel=2e-5)


def test_a_triplet_of_weight_0_is_dropped_and_one_of_weight_2_is_repeated():
    X, y = blobs()
    triplets = triplets_from_labels(y, 90, random_state=0)
    weights = np.arange(90) % 3
    repeated = LMNN().fit_triplets(X, np.repeat(triplets, weights, axis=0))
    assert_same_metric(LMNN().fit_triplets(X, triplets, weights), repeated)


def test_the_objective_counts_every_triplet_when_the_search_uses_leading_columns():
    X, y = load_digits(return_X_y=True)
    X = PCA(40).fit_transform(np.vstack([X, X + np.random.default_rng(0).normal(0, 4, X.shape)]))
    y = np.tile(y, 2)
    model = one_pass().fit(X, y)
    Z, hinge, pull = model.transform(X), 0.0, 0.0
    for label in range(10):
        members, others = Z[y == label], Z[y != label]
        _, targets = nearest_neighbors(X[y == label], None, 3)
        near = ((members[:, None] - members[targets]) ** 2).sum(axis=2)
        far = (members**2).sum(axis=1)[:, None] + (others**2).sum(axis=1) - 2 * members @ others.T
        pull, hinge = (
            pull + near.sum(),
            hinge + np.maximum(1 + near[..., None] - far[:, None], 0).sum(),
        )
    assert model.objective_ == pytest.approx((pull + hinge) / 2, rel=1e-8)


def test_impostors_too_many_to_store_give_the_same_optimum(monkeypatch):
    X, y = small_problem(0, n_rows=200, n_classes=20, apart=0)
    stored = one_pass(tol=1e-3).fit(X, y)
    monkeypatch.setattr(impostor_hinge, "MOST_PAIRS_PER_ROW", 32)
    monkeypatch.setattr(impostor_hinge, "MOST_PAIRS_IF_FEW_ROWS", 0)
    streamed = one_pass(tol=1e-3).fit(X, y)
    assert streamed.objective_ == pytest.approx(
        LargeMarginProblem(X, y).value(streamed.components_)
    )
    assert streamed.objective_ == pytest.approx(stored.objective_, rel=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("apart", [30, 1e3, 1e6])
def test_classes_with_no_impostor_are_certified_without_a_prior(solver, apart):
    X, y = small_problem(0, n_rows=60, apart=apart)
    model = one_pass(solver=solver).fit(X, y)
    assert model.objective_ == pytest.approx(
        LargeMarginProblem(X, y).value(model.components_), 1e-3
    )
    assert model.duality_gap_ <= 1e-2


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_feature_in_which_no_target_differs_parts_classes_for_free(solver):
    X, y = small_problem(4, n_features=2)
    X = np.column_stack([X, X[:, 0] + (y == 0)])
    problem = LargeMarginProblem(X, y)
    assert_certified(one_pass(solver=solver, tol=1e-3).fit(X, y), problem, problem.optimum())


def test_with_more_features_than_rows_the_published_optimum_is_zero():
    X, y = small_problem(0, n_rows=15, n_features=40)
    model = one_pass().fit(X, y)
    assert model.objective_ == model.duality_gap_ == 0
    assert LargeMarginProblem(X, y).value(model.components_) < 1e-9


def test_without_a_prior_the_margin_only_scales_the_metric():
    X, y = blobs()
    small, large = (one_pass(margin=margin, tol=1e-4).fit(X, y) for margin in (1, 9))
    assert_allclose(large.pairwise_distances(X), 3 * small.pairwise_distances(X), atol=0.3)
    assert large.objective_ == pytest.approx(9 * small.objective_, rel=2e-4)


@pytest.mark.parametrize("load", [load_wine, load_digits])
def test_with_the_defaults_the_margin_changes_the_neighbourhoods(load):
    X, y = load(return_X_y=True)
    small, large = (
        nearest_neighbors(LMNN(margin=margin).fit_transform(X, y), None, 3)[1]
        for margin in (0.1, 10)
    )
    assert (np.sort(small) != np.sort(large)).any(axis=1).mean() > 0.3


def test_a_later_pass_takes_its_targets_from_the_pass_before():
    X, y = blobs()
    first = one_pass(tol=1e-4).fit(X, y)
    second = LMNN(alpha=0, n_passes=2, tol=1e-5).fit(X, y)
    triplets = all_triplets(target_pairs(first.transform(X), y), y)
    expected = LargeMarginProblem(X, y, triplets=triplets).value(second.components_)
    assert second.objective_ == pytest.approx(expected, rel=1e-2)
    assert {record["pass"] for record in second.history_} == {1, 2}


@pytest.mark.parametrize(("solver", "alpha"), list(product(SOLVERS, [0, 1])))
def test_a_limit_on_the_rank_reports_its_own_objective_and_no_gap(solver, alpha):
    X, y = small_problem(5, n_rows=45, n_features=5)
    model = one_pass(alpha, n_components=2, solver=solver).fit(X, y)
    problem = LargeMarginProblem(X, y, alpha=alpha)
    assert model.converged_
    assert np.isnan(model.duality_gap_)
    assert model.objective_ == pytest.approx(problem.value(model.components_))
    assert model.objective_ <= 1.01 * problem.value(one_pass(alpha).fit(X, y).components_[:2])


@pytest.mark.parametrize("options", [{}, {"max_anchors": 149, "random_state": 0}])
def test_an_outlying_row_loses_its_targets_and_leaves_the_metric_alone(options):
    X, y = blobs()
    clean = LMNN(prior="isotropic", **options).fit(X, y)
    dirty = LMNN(prior="isotropic", **options).fit(np.where(np.c_[:150] == 7, 9999, X), y)
    assert (clean.n_trimmed_, dirty.n_trimmed_) == (0, 3)
    assert_allclose(dirty.pairwise_distances(X), clean.pairwise_distances(X), rtol=0.3, atol=0.3)


def test_an_outlying_row_does_not_mislead_the_start():
    X, y = small_problem(0, n_rows=600, n_features=8, n_classes=10, apart=1.5)
    clean, dirty = (LMNN(n_passes=1).fit(rows, y) for rows in (X, np.r_[X[:1] + 9999, X[1:]]))
    assert dirty.n_iter_ <= 2 * clean.n_iter_


def test_the_published_problem_is_trimmed_only_on_request():
    X, y = small_problem(0, n_rows=60)
    X[7] = 99
    targets = target_pairs(X, y)
    for trim, kept in (("auto", targets), (True, targets[targets[:, 0] != 7])):
        problem = LargeMarginProblem(X, y, triplets=all_triplets(kept, y))
        model = one_pass(trim=trim).fit(X, y)
        assert model.objective_ == pytest.approx(problem.value(model.components_))


def test_a_diffuse_class_and_rows_among_near_copies_keep_their_targets():
    rng, y = np.random.default_rng(0), np.arange(400) // 50
    diffuse = rng.normal(size=(400, 8)) * np.where(y == 0, 30, 1)[:, None]
    copies = rng.integers(5, size=(400, 2)) + 1e-4 * rng.normal(size=(400, 2))
    assert LMNN(n_passes=1).fit(diffuse, y).n_trimmed_ == 0
    assert LMNN(n_passes=1).fit(copies, y // 4).n_trimmed_ == 0


def test_two_components_keep_the_two_informative_columns():
    assert held_out_accuracy(LMNN(n_components=2)) >= 0.95


@settings(max_examples=10)
@given(seeds, st.integers(1, 12))
def test_stopping_short_still_reports_true_figures(seed, max_iter):
    X, y = small_problem(seed)
    with pytest.warns(ConvergenceWarning, match="max_iter"):
        model = one_pass(tol=1e-9, max_iter=max_iter).fit(X, y)
    problem = LargeMarginProblem(X, y)
    assert (model.n_iter_, model.converged_) == (max_iter, False)
    assert model.objective_ == pytest.approx(problem.value(model.components_))
    assert model.objective_ * (1 - model.duality_gap_) <= problem.optimum() * (1 + 1e-6)


@pytest.mark.parametrize("shape", [(200, 60), (6000, 40)])
def test_cvxpy_refuses_a_large_problem(shape):
    X = np.random.default_rng(0).normal(size=shape)
    with pytest.raises(ValueError, match=r"too large.*solver='auto'"):
        LMNN(solver="cvxpy").fit(X, np.arange(len(X)) % 2)


@pytest.mark.parametrize(
    "options",
    [
        {"n_neighbors": 0},
        {"n_neighbors": 2.5},
        {"margin": 0},
        {"margin": np.nan},
        {"push_weight": 0},
        {"push_weight": 1},
        {"n_passes": 0},
        {"trim": "yes"},
    ],
)
def test_a_bad_parameter_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LMNN(**options).fit(*blobs())


@pytest.mark.parametrize(
    "triplets", [[[0, 3, -1]], [[0, 3, 150]], [[0, 3, 1.5]], [[0, 3]], [], [[True, False, True]]]
)
def test_bad_triplets_are_refused(triplets):
    with pytest.raises(ValueError, match="triplets"):
        LMNN().fit_triplets(blobs()[0], triplets)
