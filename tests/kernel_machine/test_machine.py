"""Kernel ridge regression, against literal solves."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime
from scipy.spatial.distance import cdist
from scipy.special import log_softmax
from sklearn.kernel_ridge import KernelRidge

from metriclearn._kernels.triangular import cholesky_factor, inverse_factor
from metriclearn._threads import Workers
from metriclearn.kernel_machine import _machine
from metriclearn.kernel_machine._metric import KernelMetric, average
from metriclearn.kernel_machine._ridge import BatchMachine, Kernel, Targets
from tests.support import seeds


def problem(seed, n_classes=None, n_rows=12):
    rng = np.random.default_rng(seed)
    points, weights = rng.normal(size=(n_rows, 2)), rng.uniform(0.5, 2, n_rows)
    if n_classes is None:
        return points, Targets(np.sin(points) + 0.1 * rng.normal(size=points.shape), weights, None)
    values = np.hstack([np.eye(count)[rng.integers(count, size=n_rows)] for count in n_classes])
    return points, Targets(values, weights, np.array(n_classes))


GROUPS = np.array([5, 0, 0, 1, 5, 2, 3, 3, 5, 7, 7, 9])


def literal_machine(points, targets, exponent, ridge, group_variance=0):
    """Solve the bordered system of kernel ridge regression with an intercept."""
    ones = np.ones((len(points), 1))
    gram = np.exp(-(cdist(points, points) ** exponent)) + np.diag(ridge / targets.weights)
    gram += group_variance * np.equal.outer(targets.units(), targets.units())
    right = np.vstack([targets.values, 0 * targets.values[0]])
    solution = np.linalg.solve(np.block([[gram, ones], [ones.T, 0]]), right)
    return solution[:-1], solution[-1]


@pytest.mark.parametrize("n_classes", [None, [3]])
@pytest.mark.parametrize("groups", [None, GROUPS])
def test_the_loss_is_that_of_refitting_without_each_row_or_group(n_classes, groups):
    points, targets = problem(0, n_classes)
    targets, predicted = targets._replace(groups=groups), []
    noise = 0.1, 0 if groups is None else 0.3
    for row in range(12):
        others = np.flatnonzero(targets.units() != targets.units()[row])
        coefficients, intercept = literal_machine(points[others], targets.take(others), 1.3, *noise)
        predicted += [np.exp(-(cdist(points[[row]], points[others]) ** 1.3)) @ coefficients]
        predicted[-1] += intercept
    predicted, shares = np.vstack(predicted), targets.weights / targets.weights.sum()
    if n_classes:
        expected = -shares @ (targets.values * log_softmax(4 * predicted, axis=1)).sum(axis=1)
    else:
        expected = np.log(shares @ np.abs(predicted - targets.values) ** 1.5).mean() / 1.5
    loss = BatchMachine(points, targets, Kernel(1, 1.3, *noise)).loss(4)
    assert loss.value == pytest.approx(expected, abs=1e-5)


@settings(max_examples=10)
@given(seeds, st.sampled_from([None, [2], [3, 2]]), st.floats(0.6, 1.99))
def test_the_slopes_match_finite_differences(seed, n_classes, exponent):
    points, targets = problem(seed, n_classes)
    targets = targets._replace(groups=GROUPS if seed % 2 else None)

    def loss(flat):
        kernel = Kernel(1, *flat[[0, 1, 3]])
        return BatchMachine(flat[4:].reshape(-1, 2), targets, kernel).loss(flat[2])

    flat = np.r_[exponent, 0.1, 4, 0.3, points.ravel()]
    slopes = np.r_[loss(flat)[2:], loss(flat).points.ravel()]
    assert_allclose(slopes, approx_fprime(flat, lambda x: loss(x).value), atol=1e-4, rtol=1e-3)


def test_the_gradients_are_the_predictors_without_each_rows_own_term():
    points, targets = problem(0)
    coefficients = literal_machine(points, targets, 1.0, 0.1)[0]
    gradients = BatchMachine(points, targets, Kernel(1, 1.0, 0.1)).gradients().reshape(2, 12, 2)

    def predict(x):
        return np.exp(-cdist([x], points[1:]))[0] @ coefficients[1:]

    assert_allclose(gradients[:, 0], approx_fprime(points[0], predict), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_triangular_routines_agree_with_numpy(dtype):
    matrix = np.cov(np.random.default_rng(0).normal(size=(6, 30))).astype(dtype)
    factor = cholesky_factor(matrix)
    assert_allclose(factor, np.linalg.cholesky(matrix), atol=1e-5)
    assert_allclose(inverse_factor(factor[2:, 2:]), np.linalg.inv(factor[2:, 2:]), atol=1e-5)
    assert cholesky_factor(-matrix) is None


def test_the_exact_machine_agrees_with_scikit_learn():
    (points, targets), queries = problem(0, n_rows=30), problem(1)[0]
    machine, held = _machine.fit_exactly(points, targets, Kernel(2, 2, 0.1), np.r_[7, 3])

    def reference(rows, asked):
        values, weights, *_ = targets.take(rows)
        model = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.25)
        return model.fit(points[rows], values - machine.mean, weights).predict(asked) + machine.mean

    assert_allclose(machine.predict(points, queries, Workers()), reference(np.r_[:30], queries))
    assert_allclose(held[:1], reference(np.delete(np.r_[:30], 7), points[[7]]))


def test_a_held_row_is_predicted_without_its_group():
    points, targets = problem(0)
    targets, kernel = targets._replace(groups=GROUPS), Kernel(2, 1.5, 0.1, 0.3)
    machine, held = _machine.fit_exactly(points, targets, kernel, np.r_[8, 3, 0, 4])
    others = np.flatnonzero(GROUPS != 5)
    gram = kernel.gram(points[others], targets.take(others))
    coefficients = np.linalg.solve(gram, targets.values[others] - machine.mean)
    expected = kernel(points[[8, 0, 4]], points[others]) @ coefficients + machine.mean
    assert_allclose(held[[0, 2, 3]], expected)


@pytest.mark.parametrize("groups", [None, np.arange(600) % 200])
def test_landmarks_and_blocks_come_close_to_the_exact_machine(monkeypatch, groups):
    monkeypatch.setattr(_machine, "N_LANDMARKS", 40)
    monkeypatch.setattr(_machine, "BLOCK_SIZE", 100)
    (points, targets), queries = problem(0, n_rows=600), problem(1, n_rows=200)[0]
    arguments = points, targets._replace(groups=groups), Kernel(3, 1.2, 0.05), np.arange(0, 600, 4)
    exact, exact_held = _machine.fit_exactly(*arguments)
    blocks, held = _machine.fit_in_blocks(*arguments, np.random.default_rng(0), Workers())
    assert blocks.supports.shape == (12, 140)
    answers = [machine.predict(points, queries, Workers()) for machine in (exact, blocks)]
    assert np.std(answers[0] - answers[1]) < 0.025
    assert np.std(held - exact_held) < 0.025


def test_the_average_of_metrics_has_the_average_squared_distance():
    rng = np.random.default_rng(0)
    metrics = [KernelMetric(rng.random(3), rng.random((3, 2)), Kernel(h, 1, 1)) for h in (1, 5)]
    *each, mean = (
        (metric.embed(np.array([[1.0, -2, 3]])) ** 2).sum() / metric.kernel.bandwidth**2
        for metric in [*metrics, average(metrics)]
    )
    assert mean == pytest.approx(np.mean(each))


def test_a_row_is_predicted_without_a_whole_set_and_as_a_weighted_sum():
    (points, targets), kernel = problem(0), Kernel(2, 1.5, 0.1)
    found = _machine.predict_without(points, targets, kernel, [np.r_[4, 0, 7]], Workers())
    mean = np.average(targets.values, axis=0, weights=targets.weights)
    others = np.delete(np.r_[:12], [4, 0, 7])
    known, every = targets.take(others), np.arange(9)[None]
    weights = _machine.row_weights(points[others], known, kernel, points[[4]], every)
    gram = np.exp(-((cdist(points, points[others]) / 2) ** 1.5))
    assert_allclose(weights @ (gram[others] + np.diag(0.1 / known.weights)), gram[[4]], atol=1e-6)
    assert_allclose(found, mean + weights @ (known.values - mean))
