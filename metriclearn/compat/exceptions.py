"""This module keeps the import path ``metric_learn.exceptions``."""

from metriclearn.compat._adapter import NonPSDError, PreprocessorError

__all__ = ["NonPSDError", "PreprocessorError"]
