"""These functions compute distances and exact neighbours, Euclidean or under a matrix."""

from metriclearn.distances._neighbors import nearest_neighbors
from metriclearn.distances._pairwise import paired_distances, pairwise_distances

__all__ = ["nearest_neighbors", "paired_distances", "pairwise_distances"]
