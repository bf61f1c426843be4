"""This module keeps the import path ``metric_learn.itml``."""

from metriclearn.compat._pairs import ITML, ITML_Supervised

__all__ = ["ITML", "ITML_Supervised"]
