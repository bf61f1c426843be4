"""A gallery of enrolled samples, which says who a new sample is, and its stores."""

from metriclearn.gallery._fingerprint import keep_digest as keep_digest
from metriclearn.gallery._gallery import Gallery

__all__ = ["Gallery"]
