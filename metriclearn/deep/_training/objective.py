"""This module builds a fit's criterion, and numbers the classes for it."""

import copy
from typing import Any

import numpy as np
import torch

from metriclearn._typing import Array
from metriclearn._validation import read_labels
from metriclearn.deep._training.criterion import (
    HEADS,
    LOSSES,
    PROXY_LOSSES,
    Criterion,
    has_class_weights,
)
from metriclearn.deep._training.supervision import LabelSupervision
from metriclearn.deep._training.validation import Embed
from metriclearn.deep.losses import ClassificationLoss, VerificationLoss

ROWS_FOR_A_PROXY = 4


def learns_classes(model: Any) -> bool:
    return has_class_weights(model.loss) or bool(model.classification_weight)


def number_classes(
    model: Any, names: Array, codes: Array, known: list[Any] | None
) -> tuple[list[Any], Array]:
    """Return all the classes so far, and each row's position among them.

    A loss object gets sorted classes, as its own weights may expect. Otherwise they are in order
    of appearance, so that their names do not matter.
    """
    order = np.argsort(np.unique(codes, return_index=True)[1])
    present = (names if callable(model.loss) else names[order]).tolist()
    numbers = {name: number for number, name in enumerate(known or ())}
    if known and learns_classes(model) and (new := [n for n in present if n not in numbers]):
        raise ValueError(
            f"This loss has weights for each class, and none for {new[0]!r}. List all the classes "
            "in the first call of partial_fit, or use fit with warm_start=True."
        )
    for name in present:
        numbers.setdefault(name, len(numbers))
    return list(numbers), np.array([numbers[name] for name in names.tolist()])[codes]


def declared_classes(model: Any, classes: Any) -> list[Any] | None:
    """Return the ``classes`` of a first call of partial_fit."""
    if classes is None and learns_classes(model):
        raise ValueError(
            "This loss has weights for each class, so the first call of partial_fit needs classes."
        )
    return None if classes is None else read_labels(classes)[0].tolist()


def check_needs_no_labels(model: Any) -> None:
    for name, is_used in {
        "classification_weight": model.classification_weight,
        "remine_every": model.remine_every,
        "A miner": callable(model.mining),
        "This loss": has_class_weights(model.loss) or not model._takes_listed_pairs(),
    }.items():
        if is_used:
            raise ValueError(f"{name} needs class labels. Use fit, or leave it unset.")


def build_criterion(
    model: Any, n_components: int, n_classes: int, last: Criterion | None, head: Any
) -> Criterion:
    """Build the criterion. The trained weights of ``last``, or a trained ``head``, carry on."""
    if (longest := max(model._nested_lengths(), default=0)) > n_components:
        raise ValueError(f"matryoshka_dims holds {longest}, but an embedding has {n_components}.")
    options: dict[str, Any] = {} if model.margin is None else {"margin": model.margin}
    loss: Any
    if last is not None:
        loss = copy.deepcopy(last.loss)
    elif head is not None and head.kind == model._head_kind():
        loss = copy.deepcopy(head)
    elif callable(model.loss):
        loss = copy.deepcopy(model.loss)
    elif model.loss in HEADS:
        loss = VerificationLoss(n_components, model.loss)
    elif model.loss in PROXY_LOSSES:
        loss = PROXY_LOSSES[model.loss](n_components, n_classes, **options)
    else:
        is_mined = model.loss == "triplet" and isinstance(model.mining, str)
        loss = LOSSES[model.loss](**options, **({"mining": model.mining} if is_mined else {}))
    if isinstance(loss, ClassificationLoss) and (
        len(loss.directions) < n_classes or loss.directions.shape[1] != n_components
    ):
        raise ValueError(f"The loss needs n_components={n_components} and n_classes={n_classes}.")
    classifier = None if last is None else copy.deepcopy(last.classifier)
    if model.classification_weight and classifier is None:
        classifier = ClassificationLoss(n_components, n_classes)
    miner = copy.deepcopy(model.mining) if callable(model.mining) else None
    nested = model._nested_lengths(), bool(model.normalize)
    return Criterion(loss, classifier, model.classification_weight, miner, *nested)


@torch.no_grad()
def start_proxies(loss: ClassificationLoss, supervision: LabelSupervision, embed: Embed) -> None:
    """Start each class's vector at its mean. Random ones would undo what a network has learned."""
    rows = supervision.rows[np.argsort(supervision.labels[supervision.rows], kind="stable")]
    labels = supervision.labels[rows]
    rows = rows[np.arange(len(rows)) - np.searchsorted(labels, labels) < ROWS_FOR_A_PROXY]
    classes, starts = np.unique(supervision.labels[rows], return_index=True)
    means = torch.from_numpy(np.add.reduceat(embed(rows), starts))
    loss.directions[classes] = torch.nn.functional.normalize(means).to(loss.directions)
