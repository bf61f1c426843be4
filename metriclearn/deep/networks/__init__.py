"""This package holds the built-in networks, which map each sample to ``n_components`` numbers."""

from metriclearn.deep.networks._cnn import CNN
from metriclearn.deep.networks._encoder import Encoder
from metriclearn.deep.networks._mlp import MLP
from metriclearn.deep.networks._sequence import SequenceNetwork
from metriclearn.deep.networks._signal import SignalNetwork
from metriclearn.deep.networks._text import TextNetwork
from metriclearn.deep.networks._tree import TreeNetwork

__all__ = [
    "CNN",
    "MLP",
    "Encoder",
    "SequenceNetwork",
    "SignalNetwork",
    "TextNetwork",
    "TreeNetwork",
]
