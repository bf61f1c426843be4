"""Every library in the benchmarks, behind one signature.

A builder imports its library and returns a function of one problem, so imports are never timed.
That function returns what is to be judged, such as the map ``L``.
"""

from collections.abc import Callable
from typing import Any

Problem = dict[str, Any]
Fit = Callable[[Problem], dict[str, Any]]
