"""This module keeps the import path ``metric_learn.lmnn``."""

from metriclearn.compat._labelled import LMNN

__all__ = ["LMNN"]
