"""Learn distances from labels, pairs or triplets, inside scikit-learn."""

from metriclearn import constraints, distances
from metriclearn.linear.lmnn import LMNN
from metriclearn.linear.lmnn_classifier import LMNNClassifier
from metriclearn.linear.mmc import MMC

__version__ = "0.1.0"
__all__ = ["LMNN", "MMC", "LMNNClassifier", "constraints", "distances"]
