"""This package adapts fixed embeddings to a search task, from known matches alone."""

from metriclearn.retrieval._adapter import RetrievalAdapter
from metriclearn.retrieval._corpus import SAME_DOCUMENT as SAME_DOCUMENT
from metriclearn.retrieval._maps import unit_rows as unit_rows

__all__ = ["RetrievalAdapter"]
