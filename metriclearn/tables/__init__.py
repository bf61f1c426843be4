"""Prediction from similar rows, for tables with gaps, categories and dates."""

from metriclearn.tables._base import MetricPredictor as MetricPredictor
from metriclearn.tables._classifier import MetricClassifier
from metriclearn.tables._coding import (
    CategoryCode as CategoryCode,
    NumberCode as NumberCode,
)
from metriclearn.tables._encoder import TableEncoder
from metriclearn.tables._explanation import Explanation
from metriclearn.tables._forecasts import Trend as Trend
from metriclearn.tables._intervals import (
    ConformalErrors as ConformalErrors,
    ConformalRatios as ConformalRatios,
    ErrorSizes as ErrorSizes,
    LaterErrors as LaterErrors,
    StrangerErrors as StrangerErrors,
)
from metriclearn.tables._neighbor_vote import NeighborVote as NeighborVote
from metriclearn.tables._novelty import Reach as Reach
from metriclearn.tables._penguins import load_penguins
from metriclearn.tables._probabilities import Probabilities as Probabilities, RareVotes as RareVotes
from metriclearn.tables._reading import TableFormat as TableFormat, find_spelling as find_spelling
from metriclearn.tables._regressor import MetricRegressor
from metriclearn.tables._softmax import SoftmaxCalibration as SoftmaxCalibration
from metriclearn.tables._spelling import Spelling as Spelling
from metriclearn.tables._text_coding import TextCode as TextCode
from metriclearn.tables._time import Timeline as Timeline

__all__ = ["Explanation", "MetricClassifier", "MetricRegressor", "TableEncoder", "load_penguins"]
