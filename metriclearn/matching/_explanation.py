"""This module adds up the terms of a score by the columns that they come from."""

from typing import Any

import numpy as np
import pandas as pd

from metriclearn._typing import Array
from metriclearn.matching._features import EMBEDDING, WHOLE_ROW, Comparison
from metriclearn.matching._learning import Scorer


def _owners(comparison: Comparison) -> tuple[list[str], Array]:
    """Name each line of an explanation, and mark the features that belong to it."""
    tables, names = (comparison.left.records, comparison.right.records), dict[int, str]()
    for owner, line in enumerate(comparison.lines):
        both = (t.names[c] for t, c in zip(tables, line, strict=True) if c is not None)
        name = " / ".join(dict.fromkeys(both))
        names[owner] = f"{name} (right)" if name in names.values() else name
    names[WHOLE_ROW] = "(whole row)"
    if EMBEDDING in comparison.owners:
        names[EMBEDDING] = "(embedding)"
    return list(names.values()), comparison.owners[:, None] == list(names)


def column_weights(comparison: Comparison, leads: Array) -> dict[str, float]:
    """Share out ``leads``, which is what each feature adds to a match more than to its rivals."""
    names, is_owned = _owners(comparison)
    totals = (leads @ is_owned).clip(0).astype(float)
    return dict(zip(names, (totals / max(totals.sum(), 1e-12)).tolist(), strict=True))


def explain_pairs(comparison: Comparison, scorer: Scorer, pairs: Array) -> Any:
    names, is_owned = _owners(comparison)
    parts = (scorer.terms(comparison.features(b)) @ is_owned for b in comparison.blocks(pairs))
    terms = np.vstack([np.empty((0, len(names))), *parts])
    terms = np.column_stack([terms, np.full(len(pairs), -scorer.even_score)])
    # The calibration may bend, so each pair has its own number of log odds for a unit of score.
    margins = terms.sum(axis=1)
    terms *= (scorer.log_odds(margins + scorer.even_score) / np.where(margins, margins, 1))[:, None]
    values = np.full((2, *terms.shape), "", dtype=object)
    for place, side in enumerate((comparison.left, comparison.right)):
        cells = side.records.cells(pairs[:, place])
        for owner, line in enumerate(comparison.lines):
            if line[place] is not None:
                values[place, :, owner] = cells[:, line[place]]
    index = pd.MultiIndex.from_arrays(
        [*np.repeat(pairs, terms.shape[1], axis=0).T, [*names, "(baseline)"] * len(pairs)],
        names=["left", "right", "column"],
    )
    columns = {"left_value": values[0], "right_value": values[1], "contribution": terms}
    return pd.DataFrame({name: each.ravel() for name, each in columns.items()}, index=index)
