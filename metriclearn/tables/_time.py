"""Finding the time column, and placing rows after the end of the training span."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np

from metriclearn._typing import Array
from metriclearn.tables._coding import DAY, NumberCode
from metriclearn.tables._encoder import TableEncoder
from metriclearn.tables._strays import time_span

LEAST_TIMES, LEAST_ROWS = 4, 20
# A placeholder, such as 9999-12-31, lies over this many spans ahead. If no training row has one, it
# is a date that also lies this many days ahead.
PLACEHOLDER_HORIZON, PLACEHOLDER_DAYS = 10, 50 * 365


def _number_code(encoder: TableEncoder, place: int) -> NumberCode | None:
    code = encoder._codes[place]
    return code if isinstance(code, NumberCode) and code.n_ramps else None


def _dates(encoder: TableEncoder) -> dict[int, NumberCode]:
    """Return the columns that hold dates, and not just times of day."""
    return {
        place: code
        for place, spelling in enumerate(encoder.format_.spellings)
        if spelling.kind == "date" and spelling.order != "clock"
        if (code := _number_code(encoder, place))
    }


def _shortage(times: Array) -> str:
    known = times[~np.isnan(times)]
    n_times = len(np.unique(known))
    is_short = n_times < LEAST_TIMES or len(known) < LEAST_ROWS
    return f"{n_times} distinct times in {len(known)} rows" * is_short


def _named_place(time: Any, encoder: TableEncoder) -> int:
    names, labels = encoder.format_.names, encoder.format_.labels
    labels = labels or list(map(str, range(len(names))))  # an array's columns have numbers
    if not isinstance(time, str | Integral) or str(time) not in (*names, *labels):
        raise ValueError(
            f"time must be None, 'auto' or the name of a column of X, not {time!r:.80}. The "
            f"columns are {names!r:.200}. If the times are an array, make it a column of X."
        )
    place = (labels if str(time) in labels else names).index(str(time))
    if _number_code(encoder, place) is None:
        raise ValueError(
            f"The time column {time!r} must hold dates or numbers that vary, but its kind is "
            f"{encoder.kinds_[names[place]]!r}. Convert it, or set its kind with "
            "encoder=TableEncoder(kinds=...)."
        )
    return place


@dataclass(frozen=True)
class Timeline:
    """The ``place`` of the time column, and the ``columns`` and ``ramps`` that move on with it.

    The training span runs from the location ``first`` to ``last``, and leaves out stray times. A
    time is 0 and 1 there, and a *horizon* is its excess over 1. ``span`` is in days for a date, and
    else in the column's own unit. ``ends`` has the value of each ramp at the end of the span.
    Locations from ``never`` on are placeholders.
    """

    place: int
    first: float
    last: float
    span: float
    columns: Array
    ramps: Array
    ends: Array
    never: float

    @classmethod
    def find(
        cls, time: Any, encoder: TableEncoder, rows: Array, locations: Array, weights: Array
    ) -> Self | None:
        """Take the named column, or for "auto" the date that is latest in a typical row."""
        if time is None:
            return None
        codes: dict[int, Any] = _dates(encoder)
        locations = locations[weights > 0]
        if isinstance(time, str) and time == "auto":
            is_filled = np.isnan(locations[:, list(codes)]).mean(axis=0) <= 0.5
            usable = [
                place
                for place, filled in zip(codes, is_filled, strict=True)
                if filled and not _shortage(locations[:, place])
            ]
            if not usable:
                return None
            place = max(usable, key=lambda place: codes[place].median)
        else:
            place = _named_place(time, encoder)
            if n_gaps := np.isnan(locations[:, place]).sum():
                raise ValueError(
                    f"The time column {time!r} is missing in {n_gaps:,} rows. Fill or drop them."
                )
            if found := _shortage(locations[:, place]):
                raise ValueError(
                    f"The time column {time!r} has {found}, and testing on later rows needs at "
                    f"least {LEAST_TIMES} in {LEAST_ROWS}. Pass time=None."
                )
        unit, codes[place] = DAY if place in codes else 1, _number_code(encoder, place)
        starts = np.searchsorted(encoder.source_columns_, list(codes))
        counts = [code.n_ramps for code in codes.values()]
        ramps = np.concatenate(list(map(np.arange, starts, starts + counts)))
        times = locations[:, place]
        first, last = time_span(times)
        ends = rows[np.ix_(np.flatnonzero(weights > 0)[~(times > last)], ramps)].max(axis=0)
        span = float((last - first) * np.ptp(codes[place].knots) / unit)
        seen = times[times > last + PLACEHOLDER_HORIZON * (last - first)].astype(np.float64)
        horizon = max(PLACEHOLDER_HORIZON, PLACEHOLDER_DAYS / span) if unit == DAY else np.inf
        never = float(seen.min(initial=last + horizon * (last - first)))
        return cls(place, first, last, span, np.array(list(codes)), ramps, ends, never)

    def _times(self, locations: Array) -> Array:
        return (locations[:, self.place].astype(np.float64) - self.first) / (self.last - self.first)

    def training_times(self, locations: Array) -> Array:
        """Return NaN for a stray time, as for a missing one."""
        times = self._times(locations)
        return np.where((times >= 0) & (times <= 1), times, np.nan)

    def horizons(self, locations: Array) -> Array:
        is_time = locations[:, self.place].astype(np.float64) < self.never
        return np.where(is_time, np.fmax(self._times(locations) - 1, 0), 0)

    def stop(self, rows: Array, past: Array | None = None) -> Array:
        """Hold the ramps where the training or ``past`` rows left them, in place. Seasons go on."""
        ends = self.ends if past is None else past[:, self.ramps].max(axis=0)
        rows[:, self.ramps] = np.minimum(rows[:, self.ramps], ends)
        return rows
