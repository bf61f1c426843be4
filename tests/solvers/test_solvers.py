"""Losses, penalties and solvers, each on its own."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose

from metriclearn._threads import Workers
from metriclearn.constraints import target_neighbors
from metriclearn.distances._pair_list import PairList
from metriclearn.distances._points import make_points
from metriclearn.objectives.impostor_hinge import ImpostorHinge
from metriclearn.objectives.large_margin import LargeMargin
from metriclearn.objectives.penalised import Penalised
from metriclearn.objectives.penalties import LogDetPenalty
from metriclearn.solvers.descent import minimise_to_gap
from metriclearn.solvers.lbfgs import LBFGS
from metriclearn.solvers.solution import History, relative_gap
from metriclearn.solvers.working_set import minimise_in_rounds
from tests.support import seeds


def silent():
    return History(lambda *_: None)


@pytest.mark.parametrize(
    ("objective", "bound"), [(np.nan, 1), (1, np.nan), (np.nan, np.nan), (-1, -2), (1, np.inf)]
)
def test_a_broken_objective_or_bound_proves_nothing(objective, bound):
    assert np.isnan(relative_gap(objective, bound))


@pytest.mark.parametrize(
    ("objective", "bound", "gap"), [(4, 3, 0.25), (0, 0, 0), (np.inf, 1, 1), (2, -np.inf, 1)]
)
def test_the_gap_is_relative_to_the_objective(objective, bound, gap):
    assert relative_gap(objective, bound) == gap


def test_a_loss_that_is_nan_does_not_converge():
    objective = Penalised(lambda L: (np.nan, np.eye(2)), LogDetPenalty(1.0, np.ones(2)))
    start = objective.evaluate(np.eye(2))
    solution = minimise_to_gap(objective, LBFGS((2, 2)), start, 0.1, 9, silent())
    assert np.isnan(solution.gap)
    assert not solution.converged


@given(seeds, st.sampled_from([0.1, 5]))
def test_the_log_det_penalty_agrees_with_its_gradient_minimum_and_proximal_step(seed, alpha):
    rng = np.random.default_rng(seed)
    penalty = LogDetPenalty(alpha, rng.uniform(0.5, 2, 3))
    L, direction, root = np.eye(3) + rng.normal(0, 0.2, (3, 3, 3))
    up, down = (penalty.value(L + step * direction) for step in (1e-6, -1e-6))
    assert np.vdot(penalty.factor_gradient(L), direction) == pytest.approx((up - down) / 2e-6, 1e-4)

    slope = root.T @ root
    best = alpha * np.linalg.inv(slope + alpha * np.diag(penalty.precision))
    lowest = np.vdot(slope, best) + penalty.value(np.linalg.cholesky(best).T)
    assert penalty.minimum(slope) == pytest.approx(lowest)
    assert penalty.scaled_minimum(np.zeros(3), 1.0, slope) == pytest.approx(1 + lowest)

    factor = penalty.proximal_factor(slope - np.eye(3), 0.3)
    move = factor.T @ factor - (slope - np.eye(3))
    assert_allclose(2 * factor @ move, -0.3 * penalty.factor_gradient(factor), atol=1e-8)


def test_a_solver_leaves_its_objective_as_it_was():
    X, y = np.random.default_rng(0).normal(size=(60, 3)), np.arange(60) // 20
    targets = PairList.from_sorted(target_neighbors(X, y), 60)
    points, ranges = make_points(X, np.eye(3), Workers()), 20 * np.column_stack([y, y + 1])
    hinge = ImpostorHinge(points, np.eye(3), ranges, targets, 1.0)
    objective = LargeMargin(hinge, 0.5, LogDetPenalty(0.0, np.zeros(3)))
    before = objective.evaluate(np.eye(3)).value
    first, second = (
        minimise_in_rounds(objective, LBFGS((3, 3)), np.eye(3), 1e-4, 999, silent())
        for _ in range(2)
    )
    assert objective.evaluate(np.eye(3)).value == before
    assert first.converged
    assert (first.objective, first.n_iter) == (second.objective, second.n_iter)
