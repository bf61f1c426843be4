"""LAPACK's triangular routines, called without the GIL, which SciPy's Python wrappers hold."""

from ctypes import CFUNCTYPE, byref, c_int64, c_void_p
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from metriclearn._typing import Array


def _call(name: str, matrix: Array, *arguments: Any) -> None:
    """Run the routine for the precision of a matrix."""
    prefix = {"f": "s", "d": "d"}[matrix.dtype.char]
    address = get_cython_function_address("scipy.linalg.cython_lapack", prefix + name)
    CFUNCTYPE(None, *[c_void_p] * len(arguments))(address)(*arguments)


def _overwrite(name: str, matrix: Array, *flags: bytes) -> int:
    """Run a routine in place on a square Fortran-ordered matrix, and return its status."""
    # On little-endian machines, these serve a LAPACK of 32-bit integers too.
    size, status = byref(c_int64(len(matrix))), c_int64(0)
    _call(name, matrix, *flags, size, matrix.ctypes.data, size, byref(status))
    return status.value


def cholesky_factor(symmetric: Array) -> Array | None:
    """Return the lower factor, or None if the matrix is not positive definite."""
    source, size = np.ascontiguousarray(symmetric), byref(c_int64(len(symmetric)))
    factor = np.zeros(source.shape, source.dtype, order="F")
    _call("lacpy", source, b"L", size, size, source.ctypes.data, size, factor.ctypes.data, size)
    return None if _overwrite("potrf", factor, b"L") else factor


def inverse_factor(lower: Array) -> Array:
    inverse = np.array(lower, order="F")
    _overwrite("trtri", inverse, b"L", b"N")
    return inverse
