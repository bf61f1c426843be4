"""Learning a diagonal plus low-rank metric through a kernel machine, a batch at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from metriclearn._linalg import squared_norms
from metriclearn._typing import Array
from metriclearn.kernel_machine._batches import BATCH_SIZE, Batches
from metriclearn.kernel_machine._ridge import BatchMachine, Kernel, Targets
from metriclearn.solvers.adam import Adam

RANK = 8
# The first kernel, for points that lie at a root mean square distance of 1 from each other.
FIRST_KERNEL = Kernel(bandwidth=2.0, exponent=1.4, ridge=0.03)
FIRST_GROUP_VARIANCE = 0.1
# These keep the kernel matrix positive definite in float32.
LEAST_RIDGE, LEAST_EXPONENT = 1e-4, 0.6
# Adam's rates. Scales move in their logarithms, and directions in units of the scaled features.
SCALE_RATE, DIRECTION_RATE, KERNEL_RATES = 0.06, 0.008, np.array([0.1, 0.1, 0.15, 0.1, 0.15])
# The precisions of Gaussian priors on how far the scales and the kernel move.
SCALE_PRIOR, KERNEL_PRIOR = 2.0, 0.1
# The length with which the leading direction starts.
FIRST_LENGTH = 0.7


class KernelMetric(NamedTuple):
    """The embedding [X × scales, X @ directions], and the kernel that predicts from it."""

    scales: Array
    directions: Array
    kernel: Kernel

    def embed(self, X: Array) -> Array:
        scaled = X * self.scales.astype(X.dtype)
        if not self.directions.size:
            return scaled
        return np.hstack([scaled, X @ self.directions.astype(X.dtype)])


def spread(points: Array) -> float:
    """Return the root mean square distance between points, from a sample of them."""
    sample = points[:: 1 + len(points) // 4096]
    return float(np.sqrt(2 * sample.var(axis=0, dtype=np.float64).sum())) or 1.0


def average(metrics: Sequence[KernelMetric]) -> KernelMetric:
    """Average the Mahalanobis matrices, each in units of its own bandwidth."""
    units = [metric.kernel.bandwidth * np.sqrt(len(metrics)) for metric in metrics]
    scales = np.array([metric.scales / unit for metric, unit in zip(metrics, units, strict=True)])
    directions = [metric.directions / unit for metric, unit in zip(metrics, units, strict=True)]
    kernel = average_kernel([metric.kernel for metric in metrics])
    return KernelMetric(
        kernel.bandwidth * np.linalg.norm(scales, axis=0),
        kernel.bandwidth * np.hstack(directions),
        kernel,
    )


def average_kernel(kernels: Sequence[Kernel]) -> Kernel:
    logs = np.log([[kernel.bandwidth, kernel.exponent, kernel.ridge] for kernel in kernels])
    group_variance = np.prod([kernel.group_variance ** (1 / len(kernels)) for kernel in kernels])
    return Kernel(*np.r_[np.exp(logs.mean(axis=0)), group_variance].tolist())


class MetricTrainer:
    """Fits metrics to some ``rows`` of X, whose columns are near 0 and on comparable scales."""

    def __init__(
        self,
        X: Array,
        targets: Targets,
        generator: np.random.Generator,
        n_steps: int | None,
        rows: Array | None = None,
    ) -> None:
        self._X, self._targets = X, targets
        self._rows = np.arange(len(X)) if rows is None else rows
        self.n_steps = n_steps or int(np.clip(len(X) // 40, 80, 800))
        self._batches = Batches(targets, self._rows, generator)

    def _gradients(self, metric: KernelMetric) -> Array:
        """Return gradients of a machine on the metric, whose outer products RFM averages."""
        rows, kernel = self._batches.sample(2 * BATCH_SIZE), metric.kernel
        points = metric.embed(self._X[rows]) / kernel.bandwidth
        return BatchMachine(points, self._targets.take(rows), kernel).gradients()

    def _normalised(self, scales: Array, directions: Array, kernel: Kernel) -> KernelMetric:
        """Rescale a metric to a spread of 1, and its bandwidth with it."""
        sample = self._X[self._rows[:: 1 + len(self._rows) // 2048]]
        unit = spread(KernelMetric(scales, directions, kernel).embed(sample))
        kernel = replace(kernel, bandwidth=kernel.bandwidth / unit)
        return KernelMetric(scales / unit, directions / unit, kernel)

    def _first(self, scales: Array) -> KernelMetric:
        metric = self._normalised(scales, np.empty((len(scales), 0)), FIRST_KERNEL)
        group_variance = FIRST_GROUP_VARIANCE * self._batches.is_grouped
        return metric._replace(kernel=replace(FIRST_KERNEL, group_variance=group_variance))

    def kernel(self) -> Kernel:
        """Fit the kernel alone, for X as it is."""
        metric = self._descend(self._first(np.ones(self._X.shape[1])), self.n_steps, scale_rate=0)
        return replace(metric.kernel, bandwidth=metric.kernel.bandwidth / float(metric.scales[0]))

    def diagonal(self, n_rounds: int = 1) -> KernelMetric:
        """Fit a diagonal metric, by rounds of the recursive feature machine and then by descent."""
        metric = self._first(np.ones(self._X.shape[1]))
        for _ in range(n_rounds):
            products = squared_norms(self._gradients(metric).T) * metric.scales**2
            # A is the root of the products, and the scales are the root of A.
            # The floor lets descent bring back a feature that one batch found no use for.
            metric = self._first((products / (products.mean() or 1) + 1e-4) ** 0.25)
        return self._descend(metric, self.n_steps, SCALE_RATE)

    def full(self, diagonal: KernelMetric) -> KernelMetric:
        """Add the directions in which a diagonal metric's predictor changes most, and descend."""
        _, sizes, axes = np.linalg.svd(self._gradients(diagonal), full_matrices=False)
        directions = axes[:RANK].T * FIRST_LENGTH * np.sqrt(sizes[:RANK] / (sizes[0] or 1))
        metric = diagonal._replace(directions=diagonal.scales[:, None] * directions)
        return self._descend(metric, -(-self.n_steps // 2), SCALE_RATE)

    def _descend(self, metric: KernelMetric, n_steps: int, scale_rate: float) -> KernelMetric:
        """Lower the loss of the kernel machine on the rows that it leaves out, by Adam."""
        start, n_features = metric.kernel, len(metric.scales)
        base = (metric.scales / start.bandwidth).astype(self._X.dtype)
        directions = metric.directions / metric.scales[:, None]
        log_scales, scales = np.zeros(n_features), base.copy()
        # Changes in the kernel's log-width, exponent, log-ridge, log-sharpness and log-variance.
        moved = np.zeros(5)
        share = (start.exponent - LEAST_EXPONENT) / (2 - LEAST_EXPONENT)
        first_logit = np.log(share / (1 - share))

        def current() -> Kernel:
            exponent = LEAST_EXPONENT + (2 - LEAST_EXPONENT) * expit(first_logit + moved[1])
            ridge = LEAST_RIDGE + (start.ridge - LEAST_RIDGE) * np.exp(moved[2])
            values = np.exp(moved[0]), min(exponent, 1.999), ridge
            return Kernel(*np.r_[values, start.group_variance * np.exp(moved[4])].tolist())

        kernel_steps = Adam(moved, KERNEL_RATES, n_steps, pooling=0)
        scale_steps = Adam(log_scales, scale_rate, n_steps, pooling=0.5)
        direction_steps = Adam(directions, DIRECTION_RATE, n_steps, pooling=1)
        n_units = self._batches.n_units
        for _, rows in zip(range(n_steps), self._batches.around(self._X, scales), strict=False):
            kernel, sharpness = current(), float(5 * np.exp(moved[3]))
            inputs = self._X[rows] * (base / kernel.bandwidth)
            points = KernelMetric(np.exp(log_scales), directions, kernel).embed(inputs)
            slopes = BatchMachine(points, self._targets.take(rows), kernel).loss(sharpness)
            by_log_scale = np.einsum("ij,ij->j", slopes.points, points)
            by_logit = (kernel.exponent - LEAST_EXPONENT) * expit(-first_logit - moved[1])
            by_moved = [
                -by_log_scale.sum(),
                slopes.exponent * by_logit,
                slopes.ridge * (kernel.ridge - LEAST_RIDGE),
                slopes.sharpness * sharpness,
                slopes.group_variance * kernel.group_variance,
            ]
            kernel_steps.step(by_moved + KERNEL_PRIOR / n_units * moved)
            scale_steps.step(by_log_scale[:n_features] + SCALE_PRIOR / n_units * log_scales)
            direction_steps.step(inputs.T @ slopes.points[:, n_features:])
            scales[:] = base * np.exp(log_scales)
        return self._normalised(base * np.exp(log_scales), base[:, None] * directions, current())
