"""These functions score embeddings and verification decisions, in bounded memory."""

from metriclearn.metrics._corpus import corpus_scores, ranking_scores
from metriclearn.metrics._retrieval import map_at_r, precision_at_1, r_precision, recall_at_k
from metriclearn.metrics._scorers import scorer
from metriclearn.metrics._trials import one_shot_accuracy, triplet_accuracy
from metriclearn.metrics._verification import equal_error_rate, true_accept_rate

__all__ = [
    "corpus_scores",
    "equal_error_rate",
    "map_at_r",
    "one_shot_accuracy",
    "precision_at_1",
    "r_precision",
    "ranking_scores",
    "recall_at_k",
    "scorer",
    "triplet_accuracy",
    "true_accept_rate",
]
