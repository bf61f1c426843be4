"""The built-in networks. Each maps a batch to ``n_components`` numbers for each sample."""

from metriclearn.deep.networks._cnn import CNN
from metriclearn.deep.networks._encoder import Encoder
from metriclearn.deep.networks._mlp import MLP
from metriclearn.deep.networks._sequence import SequenceNetwork
from metriclearn.deep.networks._text import TextNetwork

__all__ = ["CNN", "MLP", "Encoder", "SequenceNetwork", "TextNetwork"]
