"""This module wraps the scores as scikit-learn scorers."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline

from metriclearn._validation import check_option, unwrap
from metriclearn.constraints import pairs_from_labels, triplets_from_labels
from metriclearn.distances import pair_lengths
from metriclearn.metrics._retrieval import map_at_r, precision_at_1, r_precision, recall_at_k
from metriclearn.metrics._trials import one_shot_accuracy, triplet_accuracy
from metriclearn.metrics._verification import equal_error_rate, true_accept_rate

_SCORES: dict[str, Callable[..., float]] = {
    "precision_at_1": precision_at_1,
    "recall_at_k": recall_at_k,
    "r_precision": r_precision,
    "map_at_r": map_at_r,
    "one_shot_accuracy": one_shot_accuracy,
    "triplet_accuracy": triplet_accuracy,
    "neg_equal_error_rate": equal_error_rate,
    "true_accept_rate": true_accept_rate,
}


def score_estimator(
    name: str, options: dict[str, Any], estimator: Any, X: Any, y: ArrayLike
) -> float:
    score, sign = _SCORES[name], -1 if name.startswith("neg_") else 1
    on_pairs = score in (equal_error_rate, true_accept_rate)
    if on_pairs and is_classifier(estimator) and hasattr(estimator, "threshold_"):
        return sign * score(y, -estimator.decision_function(X), **options)
    if isinstance(estimator, Pipeline) and not hasattr(estimator, "transform"):
        estimator = estimator[:-1]
    embeddings = np.asarray(unwrap(estimator.transform(X)))
    if on_pairs:
        pairs, same = pairs_from_labels(y, random_state=0)
        return sign * score(same, pair_lengths(embeddings, pairs), **options)
    truth = triplets_from_labels(y, random_state=0) if score is triplet_accuracy else y
    return score(embeddings, truth, **options)


def scorer(name: str, **options: Any) -> Callable[..., float]:
    """Make a ``scoring`` argument that transforms the held-out samples and scores them.

    Scores of pairs and triplets draw those from the labels, with a fixed seed. For a
    ``PairClassifier``, the two verification scores use its own pairs. A Pipeline that ends in a
    predictor is scored before that step.

    Parameters
    ----------
    name : str
        The name of a score in this module. The equal error rate is named "neg_equal_error_rate",
        since higher must be better.
    **options : dict
        Arguments for the score, such as ``k`` or ``false_accept_rate``.

    Returns
    -------
    callable
        A function ``f(estimator, X, y)`` that returns a float.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from sklearn.model_selection import cross_val_score
    >>> from metriclearn import RCA, metrics
    >>> X, y = load_wine(return_X_y=True)
    >>> print(cross_val_score(RCA(), X, y, scoring=metrics.scorer("map_at_r")).mean() > 0.7)
    True
    """
    check_option("name", name, _SCORES)
    signature(_SCORES[name]).bind(None, None, **options)  # a wrong option fails now, and only once
    return partial(score_estimator, name, options)
