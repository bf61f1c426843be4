"""This package offers the public API of metric-learn 0.7.0 on top of the native learners.

Use it with ``import metriclearn.compat as metric_learn``. The manual lists the differences.
"""

from metriclearn.compat import (  # noqa: F401
    base_metric,
    constraints,
    covariance,
    exceptions,
    itml,
    lfda,
    lmnn,
    lsml,
    mlkr,
    mmc,
    nca,
    rca,
    scml,
    sdml,
)
from metriclearn.compat._constraints import Constraints
from metriclearn.compat._labelled import LFDA, LMNN, MLKR, NCA, RCA, Covariance, RCA_Supervised
from metriclearn.compat._pairs import (
    ITML,
    MMC,
    SDML,
    ITML_Supervised,
    MMC_Supervised,
    SDML_Supervised,
)
from metriclearn.compat._tuples import LSML, SCML, LSML_Supervised, SCML_Supervised

__version__ = "0.7.0"
__all__ = [
    "ITML",
    "LFDA",
    "LMNN",
    "LSML",
    "MLKR",
    "MMC",
    "NCA",
    "RCA",
    "SCML",
    "SDML",
    "Constraints",
    "Covariance",
    "ITML_Supervised",
    "LSML_Supervised",
    "MMC_Supervised",
    "RCA_Supervised",
    "SCML_Supervised",
    "SDML_Supervised",
]
