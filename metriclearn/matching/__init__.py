"""This package finds the rows of two tables, or of one, that describe the same thing."""

from metriclearn.matching._columns import Layout as Layout
from metriclearn.matching._learning import Scorer as Scorer
from metriclearn.matching._matcher import RecordMatcher
from metriclearn.matching._records import Records as Records

__all__ = ["RecordMatcher"]
