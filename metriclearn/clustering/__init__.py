"""Clustering that respects yes-or-no answers about pairs of rows."""

from metriclearn.clustering._kmeans import ConstrainedKMeans

__all__ = ["ConstrainedKMeans"]
