"""Kernel ridge regression, and learning its metric from the leave-one-out error."""

from metriclearn.kernel_machine._machine import (
    KernelMachine as KernelMachine,
    fit_exactly as fit_exactly,
    fit_in_blocks as fit_in_blocks,
    predict_without as predict_without,
    row_weights as row_weights,
)
from metriclearn.kernel_machine._metric import (
    KernelMetric as KernelMetric,
    MetricTrainer as MetricTrainer,
    average as average,
    average_kernel as average_kernel,
    spread as spread,
)
from metriclearn.kernel_machine._ridge import (
    TINY as TINY,
    Kernel as Kernel,
    Targets as Targets,
    log_softmax as log_softmax,
    squared_distances as squared_distances,
)
from metriclearn.kernel_machine._targets import (
    class_targets as class_targets,
    holds_classes as holds_classes,
    number_targets as number_targets,
    read_classes as read_classes,
    read_numbers as read_numbers,
    target_moments as target_moments,
)
