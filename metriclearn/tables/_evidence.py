"""What a fit has found out about rows that it did not learn from, for the calibrations to use."""

from typing import NamedTuple

from metriclearn._typing import Array
from metriclearn.kernel_machine import Targets
from metriclearn.tables._forecasts import Forecasts
from metriclearn.tables._novelty import Reach, Strangers


class Queries(NamedTuple):
    """Rows to answer for: their embeddings, the rule's scores, and where they stand.

    ``nearest`` has the nearest training rows of each. ``unknown`` is the share by which an answer
    falls back on the target's own distribution. ``blank`` is the share of the scores' variance that
    lies in columns where the row has a surprising blank. ``overshoot`` is the share of the target's
    range by which an answer would move if the effect of a number went on past that number's
    training range. ``horizons`` is 0 but for later rows.
    """

    points: Array
    scores: Array
    nearest: Array
    novelty: Array
    remoteness: Array
    unknown: Array
    blank: Array
    overshoot: Array
    horizons: Array


class Evidence(NamedTuple):
    """The training rows, and predictions for some of them as usual rows, strangers and later rows.

    ``queries`` describes the rows ``held`` as if they were new.
    """

    points: Array
    targets: Targets
    held: Array
    queries: Queries
    reach: Reach
    strangers: Strangers
    forecasts: Forecasts | None
