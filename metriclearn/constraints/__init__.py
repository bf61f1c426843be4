"""These functions turn class labels into pairs and triplets of row indices."""

from metriclearn.constraints._given import PairConstraints
from metriclearn.constraints._impostors import impostors
from metriclearn.constraints._sampling import pairs_from_labels, triplets_from_labels
from metriclearn.constraints._targets import target_neighbors

__all__ = [
    "PairConstraints",
    "impostors",
    "pairs_from_labels",
    "target_neighbors",
    "triplets_from_labels",
]
