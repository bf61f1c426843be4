"""Prediction from similar rows, for tables with gaps, categories and dates."""

from metriclearn.tables._classifier import MetricClassifier
from metriclearn.tables._encoder import TableEncoder
from metriclearn.tables._explanation import Explanation
from metriclearn.tables._penguins import load_penguins
from metriclearn.tables._regressor import MetricRegressor

__all__ = ["Explanation", "MetricClassifier", "MetricRegressor", "TableEncoder", "load_penguins"]
