"""This module keeps the import path ``metric_learn.covariance``."""

from metriclearn.compat._labelled import Covariance

__all__ = ["Covariance"]
