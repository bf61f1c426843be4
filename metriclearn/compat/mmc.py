"""This module keeps the import path ``metric_learn.mmc``."""

from metriclearn.compat._pairs import MMC, MMC_Supervised

__all__ = ["MMC", "MMC_Supervised"]
