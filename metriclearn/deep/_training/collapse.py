"""This module warns of an embedding that no longer tells samples apart."""

import warnings
from typing import Any

import numpy as np

from metriclearn.deep._readers.samples import evenly_spaced_rows
from metriclearn.deep._training.supervision import LabelSupervision, Supervision
from metriclearn.deep._training.validation import Embed
from metriclearn.metrics import precision_at_1


def _tells_classes_apart(supervision: LabelSupervision, embed: Embed) -> bool:
    """Return whether nearest neighbours share a class nearer to always than to by chance."""
    rows = np.unique(supervision.similar_pairs(256))
    if len(set(codes := supervision.codes[rows])) < 2:
        return False
    chance = np.square(np.bincount(codes) / len(codes)).sum()
    return bool(precision_at_1(embed(rows), codes) > (1 + chance) / 2)


def warn_if_collapsed(supervision: Supervision, embed: Embed, loss: Any, n_rows: int) -> None:
    embeddings = embed(supervision.rows[evenly_spaced_rows(len(supervision.rows), n_rows)])
    spread, size = embeddings.var(axis=0).sum(), np.square(embeddings).sum(axis=1).mean()
    # A small spread alone does no harm, so labels, where there are any, settle the doubt.
    if spread > size / 100:
        return
    if isinstance(supervision, LabelSupervision):
        if _tells_classes_apart(supervision, embed):
            return
    elif spread > size / 1000:
        return
    if getattr(loss, "mining", None) == "hard":
        advice = "Hard mining does this when labels are noisy. Use mining='semi-hard'."
    else:
        advice = "Check the labels, or try a lower learning_rate or more epochs."
    warnings.warn(
        f"The embedding has collapsed: all embeddings are nearly equal. {advice}", stacklevel=6
    )
