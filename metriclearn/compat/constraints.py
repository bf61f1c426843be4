"""This module keeps the import path ``metric_learn.constraints``."""

from metriclearn.compat._constraints import Constraints, wrap_pairs

__all__ = ["Constraints", "wrap_pairs"]
