"""This package learns embeddings with neural networks.

The losses, miners, samplers and networks also suit your own torch loop.
"""

from metriclearn._optional import require

require("torch", "deep")
require("PIL", "deep")

from metriclearn.deep import losses, miners, networks, samplers
from metriclearn.deep.augmentation import Augmentation
from metriclearn.deep.cross_domain import CrossDomainSiamese
from metriclearn.deep.pretrained import Pretrained
from metriclearn.deep.siamese import Siamese

__all__ = [
    "Augmentation",
    "CrossDomainSiamese",
    "Pretrained",
    "Siamese",
    "losses",
    "miners",
    "networks",
    "samplers",
]
