"""The problems as the docs state them, in the features' own units, sharing no package code."""

import cvxpy as cp
import numpy as np


def squared_distances(A, B):
    return ((np.asarray(A, float)[:, None] - np.asarray(B, float)) ** 2).sum(axis=2)


def target_pairs(X, y, k=3):
    distances = squared_distances(X, X)
    pairs = []
    for i in range(len(X)):
        peers = [j for j in np.argsort(distances[i], kind="stable") if j != i and y[j] == y[i]]
        pairs += [(i, j) for j in peers[:k]]
    return np.array(pairs)


def all_triplets(targets, y):
    return np.array([(i, j, other) for i, j in targets for other in np.flatnonzero(y != y[i])])


def _forms(X, pairs, A):
    differences = X[pairs[:, 0]] - X[pairs[:, 1]]
    if isinstance(A, np.ndarray):
        return ((differences @ A) * differences).sum(axis=1)
    return cp.sum(cp.multiply(differences @ A, differences), axis=1)


def _solve(problem):
    try:
        problem.solve(cp.CLARABEL, max_step_fraction=0.8)
    except cp.SolverError:  # it stalls on a few problems
        problem.solve(cp.SCS, eps=1e-8)
    assert problem.status in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE)
    return problem.value


class LargeMarginProblem:
    """LMNN with ``prior="diagonal"``."""

    def __init__(self, X, y, k=3, margin=1.0, push_weight=0.5, alpha=0.0, triplets=None, weights=1):
        self.X, self.margin, self.push, self.alpha = X, margin, push_weight, alpha
        if triplets is None:
            triplets = all_triplets(target_pairs(X / X.std(axis=0) if alpha else X, y, k), y)
        self.triplets, self.weights = triplets, weights
        self.targets = np.unique(triplets[:, :2], axis=0)
        if alpha:
            prior = np.diag(1 / X.var(axis=0))
            self.precision = np.linalg.inv(prior / _forms(X, self.targets, prior).mean())

    def _excess(self, A):
        near, far = self.triplets[:, [0, 1]], self.triplets[:, [0, 2]]
        return self.margin + _forms(self.X, near, A) - _forms(self.X, far, A)

    def value(self, components):
        A = components.T @ components
        total = (1 - self.push) * _forms(self.X, self.targets, A).sum()
        total += self.push * (self.weights * np.maximum(self._excess(A), 0)).sum()
        if self.alpha:
            ratios = np.linalg.eigvalsh(components @ self.precision @ components.T)
            total += self.alpha * (ratios - np.log(ratios) - 1).sum()
        return total

    def optimum(self):
        d = self.X.shape[1]
        A = cp.Variable((d, d), PSD=True)
        total = (1 - self.push) * cp.sum(_forms(self.X, self.targets, A))
        total += self.push * cp.sum(cp.multiply(self.weights, cp.pos(self._excess(A))))
        if self.alpha:
            log_det = cp.log_det(A) + np.linalg.slogdet(self.precision)[1]
            total += self.alpha * (cp.trace(A @ self.precision) - log_det - d)
        return _solve(cp.Problem(cp.Minimize(total)))


class SeparationProblem:
    """MMC with ``prior="diagonal"``, on continuous features."""

    def __init__(self, X, pairs, same, weights=None, alpha=0.0, squared=False, diagonal=False):
        weights = np.ones(len(pairs)) if weights is None else weights
        self.X, self.squared, self.diagonal = X, squared, diagonal
        self.similar, self.dissimilar = pairs[same], pairs[~same]
        self.pull_weights, self.push_weights = weights[same], weights[~same]
        self.alpha, self.share, self.d = alpha, alpha / (1 + alpha), X.shape[1]
        prior = np.diag(1 / X.var(axis=0)) if alpha else np.eye(self.d)
        prior /= self.spread(prior)
        self.precision = np.linalg.inv(prior)
        self.prior_pull = self.pull_weights @ _forms(X, self.similar, prior)

    def spread(self, A):
        distances = np.maximum(_forms(self.X, self.dissimilar, A), 0)
        if self.squared:
            return self.push_weights @ distances
        return (self.push_weights @ np.sqrt(distances)) ** 2

    def _cost(self, A, trace):
        pull = self.pull_weights @ _forms(self.X, self.similar, A)
        size = self.prior_pull * trace(A @ self.precision) / self.d
        return pull + self.alpha / 8 * size

    def value(self, components):
        A = components.T @ components
        volume = np.linalg.det(A @ self.precision) ** (self.share / self.d) if self.share else 1
        return self._cost(A, np.trace) / (self.spread(A) ** (1 - self.share) * volume)

    def optimum(self):
        # The ratio ignores the scale of A, so fix the cost at a size that suits the solver.
        unit = len(self.dissimilar) ** (1 if self.squared else 2)
        variable = cp.Variable(self.d, nonneg=True)
        A = cp.diag(variable) if self.diagonal else cp.Variable((self.d, self.d), PSD=True)
        distances = _forms(self.X, self.dissimilar, A)
        if self.squared:
            gain = cp.log(self.push_weights @ distances)
        else:
            gain = 2 * cp.log(self.push_weights @ cp.sqrt(distances))
        if self.share:
            log_det = cp.log_det(A) + np.linalg.slogdet(self.precision)[1]
            gain = (1 - self.share) * gain + self.share / self.d * log_det
        cost = self.prior_pull * unit
        constraint = self._cost(A, cp.trace) / cost <= 1
        return cost / np.exp(_solve(cp.Problem(cp.Maximize(gain), [constraint])))
