"""Large margin nearest neighbour.

``_estimator`` checks the input and runs the one loop over passes, on rows that are in memory
(``_in_memory``) or only ever scanned (``_pool``, ``_scans``). ``_pass`` solves each pass, or
``_low_rank_pass`` if the features are too many for a full matrix.
"""

from metriclearn.linear.lmnn._classifier import LMNNClassifier as LMNNClassifier
from metriclearn.linear.lmnn._estimator import LMNN as LMNN
from metriclearn.linear.lmnn._pass import FromLabels as FromLabels, PassSolver as PassSolver
