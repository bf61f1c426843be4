"""Verification: are these two samples the same?"""

from metriclearn.verification._pair_classifier import PairClassifier

__all__ = ["PairClassifier"]
