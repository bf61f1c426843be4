"""This module keeps the import path ``metric_learn.sdml``."""

from metriclearn.compat._pairs import SDML, SDML_Supervised

__all__ = ["SDML", "SDML_Supervised"]
