"""Learn distances from labels, pairs or triplets, inside scikit-learn."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from metriclearn import constraints, distances, metrics
from metriclearn.clustering import ConstrainedKMeans
from metriclearn.export import export_onnx
from metriclearn.gallery import Gallery
from metriclearn.linear import (
    ITML,
    LFDA,
    LMNN,
    LMNNCV,
    LSML,
    MLKR,
    MMC,
    MMCCV,
    NCA,
    RCA,
    RFM,
    SCML,
    SDML,
    Covariance,
    KernelLMNN,
    LMNNClassifier,
)
from metriclearn.matching import RecordMatcher
from metriclearn.persistence import load, save
from metriclearn.prototypes import PrototypeClassifier
from metriclearn.retrieval import RetrievalAdapter
from metriclearn.tables import MetricClassifier, MetricRegressor, TableEncoder
from metriclearn.verification import PairClassifier

if TYPE_CHECKING:
    from metriclearn._images import list_images as list_images
    from metriclearn.deep import (
        CrossDomainSiamese as CrossDomainSiamese,
        Pretrained as Pretrained,
        Siamese as Siamese,
    )
    from metriclearn.faces import FaceEncoder as FaceEncoder

__version__ = "0.3.0"
# The names that need an extra are left out, so that ``import *`` works without it.
__all__ = [
    "ITML",
    "LFDA",
    "LMNN",
    "LMNNCV",
    "LSML",
    "MLKR",
    "MMC",
    "MMCCV",
    "NCA",
    "RCA",
    "RFM",
    "SCML",
    "SDML",
    "ConstrainedKMeans",
    "Covariance",
    "Gallery",
    "KernelLMNN",
    "LMNNClassifier",
    "MetricClassifier",
    "MetricRegressor",
    "PairClassifier",
    "PrototypeClassifier",
    "RecordMatcher",
    "RetrievalAdapter",
    "TableEncoder",
    "constraints",
    "distances",
    "export_onnx",
    "load",
    "metrics",
    "save",
]


def __getattr__(name: str) -> Any:
    """Import torch, dlib and matplotlib only for those who use them."""
    if name in ("CrossDomainSiamese", "Pretrained", "Siamese"):
        return getattr(_import_module("metriclearn.deep"), name)
    if name == "FaceEncoder":
        return _import_module("metriclearn.faces").FaceEncoder
    if name == "list_images":
        return _import_module("metriclearn._images").list_images
    if name in ("compat", "deep", "plot"):
        return _import_module(f"metriclearn.{name}")
    raise AttributeError(f"module 'metriclearn' has no attribute {name!r}")
