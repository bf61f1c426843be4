"""Prediction from similar rows, for tables with gaps, categories and dates."""

from metriclearn.tables._base import MetricPredictor as MetricPredictor
from metriclearn.tables._calibration import (
    ConformalErrors as ConformalErrors,
    SoftmaxCalibration as SoftmaxCalibration,
)
from metriclearn.tables._classifier import MetricClassifier
from metriclearn.tables._coding import (
    CategoryCode as CategoryCode,
    NumberCode as NumberCode,
)
from metriclearn.tables._encoder import TableEncoder
from metriclearn.tables._explanation import Explanation
from metriclearn.tables._neighbor_vote import NeighborVote as NeighborVote
from metriclearn.tables._penguins import load_penguins
from metriclearn.tables._reading import TableFormat as TableFormat, find_spelling as find_spelling
from metriclearn.tables._regressor import MetricRegressor
from metriclearn.tables._spelling import Spelling as Spelling

__all__ = ["Explanation", "MetricClassifier", "MetricRegressor", "TableEncoder", "load_penguins"]
