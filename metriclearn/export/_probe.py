"""This module makes up rows like those that a model was fitted on, to check its graph with."""

from contextlib import suppress
from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import FeatureUnion
from sklearn.preprocessing import Binarizer

from metriclearn._linalg import dense
from metriclearn._models import steps_of
from metriclearn._typing import Array
from metriclearn._validation import is_missing
from metriclearn.base import LinearLearner

N_ROWS = 64
# A learned distance of about 1 parts neighbours, so a probe need spread no wider than this.
WIDEST_SPREAD = 10


def positions(step: Any, chosen: Any = slice(None)) -> Array:
    """Return the positions of the columns that a fitted ColumnTransformer's branch takes."""
    places = np.arange(step.n_features_in_, dtype=np.int64)
    names = {name: place for place, name in enumerate(getattr(step, "feature_names_in_", ()))}
    if isinstance(chosen, slice):  # a slice of names includes its end
        start, stop = names.get(chosen.start, chosen.start), chosen.stop
        return places[start : names[stop] + 1 if stop in names else stop : chosen.step]
    return places[[names.get(column, column) for column in np.ravel(chosen).tolist()]]


def _noise(width: int) -> Array:
    """Half of the rows are positive, for the steps that accept no others."""
    noise = np.random.default_rng(width).normal(size=(N_ROWS, width))
    noise[::2] = np.abs(noise[::2])
    return noise


def _rows_for(step: Any, outputs: Array | None) -> Array:
    """Return rows that suit a step, given rows that suit the next one if there is any."""
    rows, step = _noise(step.n_features_in_), getattr(step, "first_lmnn_", step)
    if isinstance(step, LinearLearner) and hasattr(step, "mean_"):
        # Correlated columns, such as a start and an end time, can have huge weights that cancel.
        # Varying them freely would spread the embeddings so far that any error looks small.
        spread = np.sqrt(step.components_**2 @ step.var_).max()
        return step.mean_ + rows * np.sqrt(step.var_) / max(1, spread / WIDEST_SPREAD)
    if hasattr(step, "_towers") and hasattr(reader := step._towers[0].reader, "scales"):
        return reader.means + rows / np.where(reader.scales, reader.scales, np.inf)
    if hasattr(step, "categories_"):
        draw = np.random.default_rng(0).choice
        known = np.column_stack([draw(levels, N_ROWS) for levels in step.categories_]).astype(float)
        unseen = (rows > 1.5) & (getattr(step, "handle_unknown", "") != "error")
        return np.where(unseen, -77, known)
    if hasattr(step, "quantiles_"):  # it jumps at tied values, which float32 may round
        tied = step.quantiles_[np.linspace(0, step.n_quantiles_ - 1, N_ROWS).astype(int)]
        return np.where(rows > 0.5, tied, (tied + tied[::-1]) / 2)
    if isinstance(step, Binarizer):
        return step.threshold + np.random.default_rng(0).normal(size=rows.shape)
    if isinstance(step, FeatureUnion):
        branches = [branch for _, branch in step.transformer_list if not isinstance(branch, str)]
        return probe_rows(steps_of(branches[0])) if branches else rows
    if isinstance(step, ColumnTransformer):
        for name, branch, chosen in step.transformers_:
            if branch != "drop" and len(columns := positions(step, chosen)):
                own = None if outputs is None else outputs[:, step.output_indices_[name]]
                rows[:, columns] = probe_rows(steps_of(branch), own)
        return rows
    with suppress(AttributeError, IndexError, ValueError):  # it may have no inverse for these
        wanted = _noise(len(step.get_feature_names_out())) if outputs is None else outputs
        if not hasattr(step, "missing_values"):
            # An inverse may give only a few values, such as the centres of bins.
            found = np.array(dense(step.inverse_transform(wanted)))
            return found + 0.2 * rows * np.nanstd(found, axis=0)
    if outputs is not None and hasattr(step, "get_feature_names_out"):
        passed_on = dict(zip(step.get_feature_names_out(), outputs.T, strict=True))
        names = getattr(step, "feature_names_in_", [f"x{n}" for n in range(rows.shape[1])])
        rows = np.column_stack([passed_on.get(name, rows[:, n]) for n, name in enumerate(names)])
    return rows


def probe_rows(steps: list[Any], outputs: Array | None = None) -> Any:
    """Carry what each step recorded of its input back to the first step."""
    for step in reversed(steps):
        outputs = _rows_for(step, outputs) if hasattr(step, "n_features_in_") else outputs
        if outputs is not None and hasattr(step, "missing_values"):
            gap = np.nan if is_missing(step.missing_values) else step.missing_values
            outputs[1::4][_noise(outputs.shape[1])[1::4] > 0] = gap
    return outputs
