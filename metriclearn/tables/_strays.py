"""The few values that lie far from all others, as typos and placeholders do."""

import numpy as np

from metriclearn._typing import Array

# They are two rows or this share at most, or the larger share if they are one code, such as 9999.
MOST_STRAY, MOST_CODED = 0.01, 0.05
LEAST_ROWS = 20
# Stray times lie this share of the others' span away from them.
TIME_GAP = 0.5


def beyond_a_gap(values: Array, gap: float) -> Array:
    """Mark the few values that lie beyond all the others by ``gap`` times the others' range."""
    if len(values) < LEAST_ROWS:
        return np.zeros(len(values), bool)
    middle = np.median(values)
    order = np.argsort(-np.abs(values / 2 - middle / 2), kind="stable")
    ranked, is_wild = values[order] / 4, np.zeros(len(values), bool)
    # The range of the values from each position on.
    highs, lows = (way.accumulate(ranked[::-1])[::-1] for way in (np.maximum, np.minimum))
    counts = np.arange(1, max(2, int(MOST_CODED * len(values))) + 1)
    last, high, low = ranked[counts - 1], highs[counts], lows[counts]
    is_apart = (np.maximum(last - high, low - last) / gap > high - low) & (high > low)
    is_apart &= (counts <= max(2, MOST_STRAY * len(values))) | (last == ranked[0])
    is_wild[order[: counts[is_apart].max(initial=0)]] = True
    return is_wild


def time_span(times: Array) -> tuple[float, float]:
    """Return the first and the last of the times that are neither missing nor stray."""
    known = times[np.isfinite(times)].astype(np.float64)
    usual = known[~beyond_a_gap(known, TIME_GAP)]
    return float(usual.min()), float(usual.max())
