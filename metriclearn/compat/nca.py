"""This module keeps the import path ``metric_learn.nca``."""

from metriclearn.compat._labelled import NCA

__all__ = ["NCA"]
