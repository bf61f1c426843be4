"""This package adapts fixed embeddings to a search task, from known matches alone."""

from metriclearn.retrieval._adapter import RetrievalAdapter
from metriclearn.retrieval._maps import project as project

__all__ = ["RetrievalAdapter"]
