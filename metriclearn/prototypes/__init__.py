"""Classification from a few examples of each class, to which classes can be added."""

from metriclearn.prototypes._classifier import PrototypeClassifier

__all__ = ["PrototypeClassifier"]
