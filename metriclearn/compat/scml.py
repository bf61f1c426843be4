"""This module keeps the import path ``metric_learn.scml``."""

from metriclearn.compat._tuples import SCML, SCML_Supervised

__all__ = ["SCML", "SCML_Supervised"]
