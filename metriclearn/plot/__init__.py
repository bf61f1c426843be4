"""These displays plot a fitted learner, in the style of scikit-learn's displays."""

from metriclearn._optional import require

require("matplotlib", "plot")

from metriclearn.plot._convergence import ConvergenceDisplay
from metriclearn.plot._embedding import EmbeddingDisplay
from metriclearn.plot._importance import ImportanceDisplay
from metriclearn.plot._matches import MatchesDisplay
from metriclearn.plot._matrix import MatrixDisplay
from metriclearn.plot._verification import VerificationDisplay

__all__ = [
    "ConvergenceDisplay",
    "EmbeddingDisplay",
    "ImportanceDisplay",
    "MatchesDisplay",
    "MatrixDisplay",
    "VerificationDisplay",
]
