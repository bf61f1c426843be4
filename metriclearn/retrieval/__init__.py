"""This package adapts fixed embeddings to a search task, from known matches alone."""

from metriclearn.retrieval.adapter import RetrievalAdapter

__all__ = ["RetrievalAdapter"]
