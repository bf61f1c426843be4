"""This module finds the learner inside a pipeline, a search or a pair classifier."""

from typing import Any

from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from metriclearn._models import steps_of
from metriclearn.base import MetricLearner
from metriclearn.verification import PairClassifier


def is_learner(step: Any) -> bool:
    return isinstance(step, MetricLearner) or hasattr(step, "get_mahalanobis_matrix")


def fitted_steps(model: Any) -> list[Any]:
    """List a model's steps, taking the best estimator of a search in the search's place."""
    steps = []
    for step in steps_of(model):
        if hasattr(step, "refit") and hasattr(step, "cv"):
            check_is_fitted(step)
            raise ValueError("A search with refit=False keeps no fitted model to plot.")
        if isinstance(step, PairClassifier):
            check_is_fitted(step)
            steps += fitted_steps(step.learner_)
        else:
            steps.append(step)
    return steps


def transformer_of(model: Any) -> Pipeline:
    """Return the steps that make the embedding, without a final predictor or clusterer."""
    steps = fitted_steps(model)
    if steps and (hasattr(steps[-1], "predict") or not hasattr(steps[-1], "transform")):
        # A learner that also predicts, such as LMNNClassifier, stays.
        is_kept = is_learner(steps[-1]) or len(steps) == 1
        steps = steps_to_learner(model) if is_kept else steps[:-1]
    return Pipeline([(str(number), step) for number, step in enumerate(steps)])


def steps_to_learner(model: Any) -> list[Any]:
    """List the steps up to and including the last learner."""
    steps = fitted_steps(model)
    while steps and not is_learner(steps[-1]):
        steps.pop()
    if not steps:
        raise ValueError(f"{model!r:.200} holds no metric learner to plot.")
    check_is_fitted(steps[-1])
    return steps
