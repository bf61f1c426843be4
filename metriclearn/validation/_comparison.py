"""The one rule that says whether a candidate is clearly better on held-out data."""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from metriclearn._typing import Array

# The accepted chance that a candidate which is no better wins. It amounts to one standard error.
RISK = 0.16


def standard_error(
    values: Array, *, units: Array | None = None, weights: Array | None = None
) -> float:
    """Return the standard error of the weighted mean, where only the units are independent."""
    shares = np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
    deviations = shares * (values - shares @ values)
    return float(np.linalg.norm(deviations if units is None else np.bincount(units, deviations)))


def assured_gain(
    gains: Array, *, units: Array | None = None, weights: Array | None = None, risk: float = RISK
) -> float:
    """Return a lower confidence bound on the mean of paired gains. Above 0 is clearly better."""
    n_units = len(gains if units is None else np.unique(units))
    if n_units < 2:
        return -np.inf
    mean = np.average(gains, weights=weights)
    # One imagined unit without a gain keeps a few that happen to agree from looking certain.
    error = np.hypot(standard_error(gains, units=units, weights=weights), mean / n_units)
    return float(mean + stdtrit(n_units - 1, risk) * error)


def clearly_best(
    losses: Sequence[Array],
    *,
    units: Array | None = None,
    weights: Array | None = None,
    risk: float = RISK,
) -> int:
    """Return the position of the candidate with the highest assured gain over the first, or 0.

    Each candidate has a loss for each held-out item. The challengers share the risk, so trying more
    of them does not make a lucky winner more likely.
    """
    holder, *challengers = losses
    gains = [
        assured_gain(holder - each, units=units, weights=weights, risk=risk / len(challengers))
        for each in challengers
    ]
    return int(np.argmax([0, *gains]))
