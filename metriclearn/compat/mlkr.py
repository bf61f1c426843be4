"""This module keeps the import path ``metric_learn.mlkr``."""

from metriclearn.compat._labelled import MLKR

__all__ = ["MLKR"]
