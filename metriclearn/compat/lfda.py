"""This module keeps the import path ``metric_learn.lfda``."""

from metriclearn.compat._labelled import LFDA

__all__ = ["LFDA"]
