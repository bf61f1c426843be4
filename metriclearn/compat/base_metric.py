"""This module keeps the names of metric-learn's base classes, for ``isinstance`` checks."""

from metriclearn.compat._adapter import Adapter

BaseMetricLearner = MahalanobisMixin = MetricTransformer = Adapter
