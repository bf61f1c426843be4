"""Functions that apply a learner, whether it is bare, frozen or the end of a Pipeline."""

from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array

from metriclearn._linalg import dense
from metriclearn._typing import Array
from metriclearn._validation import check_complete
from metriclearn.base import MetricLearner
from metriclearn.distances import paired_distances


def steps_of(model: Any) -> list[Any]:
    """List the transformers that a sample passes through, the learner last."""
    if isinstance(model, FrozenEstimator):
        return steps_of(model.estimator)
    if isinstance(model, Pipeline):
        return [part for _, step in model.steps for part in steps_of(step)]
    return [] if model is None or model == "passthrough" else [model]


def check_model(name: str, model: Any) -> None:
    if not all(hasattr(step, "transform") for step in steps_of(model)):
        raise ValueError(
            f"{name} must be a learner, or a Pipeline that ends in one, but {model!r:.200} "
            "has no transform."
        )


def has_two_domains(model: Any) -> bool:
    return any(getattr(step, "_has_two_domains", False) for step in steps_of(model))


def is_empty(X: Any) -> bool:
    """Say whether X is a list, an array or a frame with no samples."""
    return len(X) == 0 if isinstance(X, list | tuple) else getattr(X, "shape", ())[:1] == (0,)


def embed(model: Any, X: Any, second_domain: bool = False) -> Array:
    """Return the embeddings of X. With ``model=None``, X already holds embeddings."""
    for step in steps_of(model):
        is_second = second_domain and isinstance(step, MetricLearner) and step._has_two_domains
        X = step._embed_other(X) if is_second else step.transform(X)
    name = "The embedding of X"
    return check_array(check_complete(dense(X), name), dtype=["f8", "f4"], input_name=name)


def dissimilarities(model: Any, first: Array, second: Array) -> Array:
    """Return row-by-row distances, or the negated log-odds if the model has a trained head."""
    steps = steps_of(model)
    if steps and hasattr(steps[-1], "score_embeddings"):
        return -steps[-1].score_embeddings(first, second).astype(np.float64)
    return paired_distances(first, second).astype(np.float64)
