"""This module keeps the import path ``metric_learn.rca``."""

from metriclearn.compat._labelled import RCA, RCA_Supervised

__all__ = ["RCA", "RCA_Supervised"]
