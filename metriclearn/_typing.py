"""This module names the array types that the package passes around."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
# Validated samples: a 2-D array or a SciPy CSR matrix, which share no type.
Samples: TypeAlias = Any
# What users pass as samples: arrays, nested lists, data frames or sparse matrices.
SamplesLike: TypeAlias = Any
