"""This module keeps the import path ``metric_learn.lsml``."""

from metriclearn.compat._tuples import LSML, LSML_Supervised

__all__ = ["LSML", "LSML_Supervised"]
