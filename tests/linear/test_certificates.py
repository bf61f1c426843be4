"""A reported bound holds for the user's own problem, however badly its features are conditioned."""

import warnings
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression

from metriclearn import ITML, LFDA, LMNN, LSML, MMC, RCA, SCML, Covariance, base
from metriclearn.constraints import pairs_from_labels, triplets_from_labels
from tests.oracles import LargeMarginProblem, SeparationProblem
from tests.support import seeds, small_problem

exact = np.vectorize(Fraction, otypes=[object])


def mapped(X, matrix):
    """``(X - X[0]) @ matrix`` in rational arithmetic, which shares no rounding with the package."""
    return ((exact(X) - exact(X[0])) @ exact(matrix)).astype(float)


def timestamps(noise=0.3):
    rng, y = np.random.default_rng(0), np.arange(40) % 2
    start = 1.7e9 + 1e7 * rng.normal(size=40)
    return np.c_[start, start + 60 + 10 * (y + noise * rng.normal(size=40))], y


def as_durations(X):
    return np.c_[(X[:, 0] - 1.7e9) / 1e7, X[:, 1] - X[:, 0]]


def bound_of(model):
    return model.objective_ * (1 - model.duality_gap_)


@pytest.mark.parametrize("solver", ["auto", "cvxpy"])
def test_mmc_finds_the_duration_between_two_timestamps(solver):
    X, y = timestamps()
    optimum = SeparationProblem(as_durations(X), *pairs_from_labels(y)).optimum()
    model = MMC(alpha=0, solver=solver).fit(X, y)
    assert model.objective_ == pytest.approx(0.000559, rel=1e-3)
    assert bound_of(model) <= optimum * (1 + 1e-7) <= model.objective_ * (1 + 1e-6)


@pytest.mark.parametrize("solver", ["lbfgs", "projected_gradient", "cvxpy"])
def test_lmnn_finds_the_duration_between_two_timestamps(solver):
    X, y = timestamps()
    triplets = triplets_from_labels(y, 200, random_state=0)
    optimum = LargeMarginProblem(as_durations(X), y, triplets=triplets).optimum()
    model = LMNN(alpha=0, solver=solver).fit_triplets(X, triplets)
    assert bound_of(model) <= optimum * (1 + 1e-7) <= model.objective_ * (1 + 1e-6)
    assert model.objective_ <= 1.02 * optimum


def test_a_duration_that_gives_the_class_away_costs_nothing():
    X, y = timestamps(noise=0)
    model = MMC(alpha=0).fit(X, y)
    assert model.objective_ == 0
    distances = model.pairwise_distances(X)
    assert distances[y[:, None] == y].max() < 1e-6 * distances[y[:, None] != y].min()


@pytest.mark.parametrize("learner", [Covariance(), RCA(shrinkage=0)])
def test_closed_forms_keep_a_faint_direction(learner):
    X, y = timestamps()
    expected = learner.fit(as_durations(X), y).pairwise_distances(as_durations(X))
    assert_allclose(learner.fit(X, y).pairwise_distances(X), expected, rtol=1e-5)


def test_lfda_keeps_a_faint_direction():
    X, y = timestamps()
    outputs = LFDA(shrinkage=0).fit_transform(X, y)
    assert LinearRegression().fit(outputs, y).score(outputs, y) > 0.6  # the start alone gives 0


def test_scml_can_be_given_a_faint_direction():
    X, y = timestamps()
    triplets = triplets_from_labels(y, 200, random_state=0)
    plain = SCML(basis=np.eye(2), tol=1e-3).fit_triplets(as_durations(X), triplets)
    model = SCML(basis=[[1e-7, 0], [-1, 1]], tol=1e-3).fit_triplets(X, triplets)
    assert bound_of(model) <= plain.objective_ <= model.objective_ * (1 + 2e-3)


@pytest.mark.parametrize("form", ["dense", "redundant", "wide", "sparse"])
@pytest.mark.parametrize("learner", [MMC, LMNN])
@settings(max_examples=8)
@given(seeds, st.floats(0, 12))
def test_any_invertible_map_of_the_features_leaves_the_bound_valid(learner, form, seed, digits):
    rng, (X, y) = np.random.default_rng(seed), small_problem(seed, 18)
    left, right = (np.linalg.qr(rng.normal(size=(3, 3)))[0] for _ in range(2))
    change = (
        left * 10 ** (-digits * np.r_[0, rng.uniform(), 1]) @ right * 10 ** rng.uniform(-3, 3, 3)
    )
    given = X @ change
    X = mapped(given, np.linalg.inv(change))  # the same problem, with the same rounding
    n_copies = {"redundant": 1, "wide": 20}.get(form, 0)
    given = np.hstack([given, np.repeat(given[:, :1], n_copies, axis=1)])
    rows = sparse.csr_array(given) if form == "sparse" else given
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        patch.setattr(base, "MOST_ENTRIES_DENSIFIED", 0)
        warnings.simplefilter("always")
        if learner is MMC:
            pairs = pairs_from_labels(y, 40, random_state=0)
            model, problem = MMC(alpha=0).fit_pairs(rows, *pairs), SeparationProblem
            reached = problem(mapped(given, model.components_[:3].T), *pairs).value(np.eye(3))
            optimum = problem(X, *pairs).optimum()
        else:
            options = {"y": y, "triplets": triplets_from_labels(y, 80, random_state=0)}
            model = LMNN(alpha=0, max_iter=500).fit_triplets(rows, options["triplets"])
            problem = LargeMarginProblem(mapped(given, model.components_[:3].T), **options)
            reached, optimum = problem.value(np.eye(3)), LargeMarginProblem(X, **options).optimum()
    if np.isnan(model.duality_gap_):
        assert any("can prove no bound" in str(warning.message) for warning in caught)
        assert digits > (10 if form in ("dense", "redundant") else 1)
    else:
        assert bound_of(model) <= optimum * (1 + 1e-6)
        assert reached == pytest.approx(model.objective_, rel=max(1e-7, model.duality_gap_))


def test_a_dropped_direction_that_varies_voids_the_bound():
    X, y = timestamps()
    with pytest.warns(ConvergenceWarning, match="can prove no bound"):
        model = MMC(alpha=0).fit(np.repeat(X, 30, axis=1), y)
    assert np.isnan([model.duality_gap_, model.history_[-1]["duality_gap"]]).all()
    assert not model.converged_


def test_a_feature_that_one_huge_cell_swamps_voids_the_bound():
    X, y = small_problem(0)
    X, triplets = np.vstack([X, [1e20, 0, 0]]), triplets_from_labels(y, 100, random_state=0)
    with pytest.warns(ConvergenceWarning, match="huge cells"):
        assert np.isnan(LMNN(alpha=0).fit_triplets(X, [*triplets, (0, 3, 24)]).duality_gap_)


def test_exactly_dependent_columns_keep_their_certificate():
    X, y = small_problem(0, 60)
    X = np.hstack([X, X[:, :1] + X[:, 1:2], np.eye(4)[np.arange(60) % 4]])
    assert MMC(alpha=0).fit(X, y).duality_gap_ <= 1e-3
    assert LMNN(alpha=0).fit(X, y).duality_gap_ <= 1e-2


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("learner", [ITML, LSML])
@settings(max_examples=12)
@given(seeds, st.sampled_from([1e6, 1e9, 1e12]), st.sampled_from(["diagonal", "isotropic"]))
@example(1218994, 1e9, "isotropic")  # the optimum shrinks one direction to 4e-9 of the prior
def test_with_one_huge_cell_no_tighter_fit_passes_a_bound(learner, seed, cell, prior):
    X, y = small_problem(seed, 30)
    X[seed % 30, seed % 3] = cell
    options = {"n_neighbors": None, "prior": prior, "max_iter": 100}
    fits = [learner(tol=tol, **options).fit(X, y) for tol in (1e-2, 0)]
    lowest = min(fit.objective_ for fit in fits)
    assert not any(bound_of(fit) > lowest * (1 + 1e-9) for fit in fits)
