"""The learners of a linear map, one to a file."""

from metriclearn.linear._pair_learner import PairLearner as PairLearner
from metriclearn.linear._penalised_pairs import PenalisedPairs as PenalisedPairs
from metriclearn.linear.covariance import Covariance
from metriclearn.linear.itml import ITML
from metriclearn.linear.kernel_lmnn import KernelLMNN
from metriclearn.linear.lfda import LFDA
from metriclearn.linear.lmnn import LMNN, LMNNClassifier
from metriclearn.linear.lsml import LSML
from metriclearn.linear.mlkr import MLKR
from metriclearn.linear.mmc import MMC
from metriclearn.linear.nca import NCA
from metriclearn.linear.rca import RCA
from metriclearn.linear.rfm import RFM
from metriclearn.linear.scml import SCML
from metriclearn.linear.sdml import SDML
from metriclearn.linear.tuning import LMNNCV, MMCCV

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
    "Covariance",
    "KernelLMNN",
    "LMNNClassifier",
]
