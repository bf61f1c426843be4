"""A gallery of enrolled samples, which says who a new sample is, and its stores."""

from metriclearn.gallery._gallery import Gallery

__all__ = ["Gallery"]
