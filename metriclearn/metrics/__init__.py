"""These functions score embeddings and verification decisions, in bounded memory."""

from metriclearn.metrics._corpus import (
    corpus_scores,
    queries_of as queries_of,
    ranking_scores,
    ranks_of_matches as ranks_of_matches,
    read_embeddings as read_embeddings,
    read_matches as read_matches,
    scores_by_query as scores_by_query,
)
from metriclearn.metrics._retrieval import map_at_r, precision_at_1, r_precision, recall_at_k
from metriclearn.metrics._scorers import score_estimator as score_estimator, scorer
from metriclearn.metrics._thresholds import (
    gallery_thresholds as gallery_thresholds,
    nearest_other_ids as nearest_other_ids,
    pair_threshold as pair_threshold,
)
from metriclearn.metrics._trials import one_shot_accuracy, triplet_accuracy
from metriclearn.metrics._verification import (
    OperatingPoints as OperatingPoints,
    equal_error_rate,
    true_accept_rate,
)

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
