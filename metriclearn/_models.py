"""Functions that apply a learner, whether it is bare, frozen, or in a Pipeline or a search."""

import math
import warnings
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array, get_tags

from metriclearn._lazy import is_lazy
from metriclearn._linalg import dense
from metriclearn._typing import Array
from metriclearn._validation import check_complete
from metriclearn.base import MetricLearner
from metriclearn.distances import paired_distances

_LARGEST_SQUARE = {np.dtype(kind): float(np.finfo(kind).max) / 16 for kind in ("f8", "f4")}


def steps_of(model: Any) -> list[Any]:
    """List the transformers that a sample passes through, the learner last."""
    if model is None:
        return []
    if isinstance(model, FrozenEstimator):
        return steps_of(model.estimator)
    if hasattr(model, "best_estimator_"):
        return steps_of(model.best_estimator_)
    if isinstance(model, Pipeline):
        return [part for _, step in model.steps for part in steps_of(step)]
    return [] if model == "passthrough" else [model]


def check_model(name: str, model: Any) -> None:
    if not all(hasattr(step, "transform") for step in steps_of(model)):
        raise ValueError(
            f"{name} must be a learner, or a Pipeline that ends in one, but {model!r:.200} "
            "has no transform."
        )


def is_frozen(model: Any) -> bool:
    """Say whether a fit would teach the model nothing."""
    if isinstance(model, Pipeline):
        return all(is_frozen(step) for _, step in model.steps)
    if isinstance(model, FrozenEstimator) or not hasattr(model, "fit"):
        return True
    return hasattr(model, "__sklearn_tags__") and not get_tags(model).requires_fit


def has_two_domains(model: Any) -> bool:
    return any(getattr(step, "_has_two_domains", False) for step in steps_of(model))


def is_empty(X: Any) -> bool:
    """Say whether X is a list, an array or a frame with no samples."""
    if isinstance(X, list | tuple):
        return len(X) == 0
    return not is_lazy(X) and getattr(X, "shape", ())[:1] == (0,)


def drop_abstentions(step: Any, output: Any) -> tuple[Any, Array | None]:
    """Drop the rows of NaN by which a step such as ``FaceEncoder`` declines to embed a sample.

    The second result marks the rows that are kept, and is None if that is all of them.
    """
    if not getattr(step, "_may_abstain", False):
        return output, None
    is_kept = ~np.isnan(np.asarray(output)).all(axis=1)
    if is_kept.all():
        return output, None
    return getattr(output, "iloc", output)[np.flatnonzero(is_kept)], is_kept


def embed_usable(model: Any, X: Any, second_domain: bool = False) -> tuple[Array, Array]:
    """Return the embeddings of the samples that have one, and a mask of those samples.

    With ``model=None``, X already holds embeddings.
    """
    if is_empty(X):
        return np.empty((0, 0)), np.empty(0, bool)
    is_usable = None
    for step in steps_of(model):
        is_second = second_domain and isinstance(step, MetricLearner) and step._has_two_domains
        X, is_kept = drop_abstentions(
            step, step._embed_other(X) if is_second else step.transform(X)
        )
        if is_kept is not None:
            is_usable = is_kept
            if not is_kept.any():
                return np.empty((0, 0)), is_kept
    embeddings = _check_embeddings(X)
    return embeddings, np.ones(len(embeddings), bool) if is_usable is None else is_usable


def embed(model: Any, X: Any, second_domain: bool = False) -> Array:
    """Return the embeddings of X, and refuse it if a sample has none."""
    embeddings, is_usable = embed_usable(model, X, second_domain)
    if len(rows := np.flatnonzero(~is_usable)):
        raise ValueError(
            f"The model gives no embedding for {len(rows):,} of the samples, such as those at "
            f"{rows[:5].tolist()}. A photo must show exactly one face. Replace or drop them."
        )
    return embeddings


def warn_of_unusable(is_usable: Array, what: str) -> None:
    if n_lost := np.count_nonzero(~is_usable):
        warnings.warn(
            f"{n_lost:,} of the {len(is_usable):,} {what} have no embedding, and were left out.",
            stacklevel=3,
        )


def _check_embeddings(X: Any) -> Array:
    # check_array takes longer than an approximate search, so a plain array goes to it only if bad.
    is_plain = type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype in _LARGEST_SQUARE
    if is_plain and _is_in_range(X):
        return X
    name = "The embedding of X"
    X = check_array(check_complete(dense(X), name), dtype=list(_LARGEST_SQUARE), input_name=name)
    if not _is_in_range(X):
        raise ValueError(f"Squared distances would overflow {X.dtype}. Scale X down.")
    return X


def _is_in_range(embeddings: Array) -> bool:
    largest = _LARGEST_SQUARE[embeddings.dtype]
    if np.vdot(embeddings, embeddings) <= largest:  # which is quick, and nearly always so
        return True
    return np.abs(embeddings).max() <= math.sqrt(largest / embeddings.shape[1])


def dissimilarities(model: Any, first: Array, second: Array) -> Array:
    """Return row-by-row distances, or the negated log-odds if the model has a trained head."""
    steps = steps_of(model)
    if steps and hasattr(steps[-1], "score_embeddings"):
        return -steps[-1].score_embeddings(first, second).astype(np.float64)
    return paired_distances(first, second).astype(np.float64)
