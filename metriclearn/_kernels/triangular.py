"""LAPACK's triangular routines, called without the GIL, which SciPy's Python wrappers hold."""

from ctypes import CFUNCTYPE, byref, c_int64, c_void_p

import numpy as np
from numba.extending import get_cython_function_address

from metriclearn._typing import Array


def _overwrite(name: str, matrix: Array, *flags: bytes) -> int:
    """Run a routine in place on a square Fortran-ordered matrix, and return its status."""
    prefix = {"f": "s", "d": "d"}[matrix.dtype.char]
    address = get_cython_function_address("scipy.linalg.cython_lapack", prefix + name)
    routine = CFUNCTYPE(None, *[c_void_p] * (len(flags) + 4))(address)
    # On little-endian machines, these serve a LAPACK of 32-bit integers too.
    size, status = c_int64(len(matrix)), c_int64(0)
    routine(*flags, byref(size), matrix.ctypes.data, byref(size), byref(status))
    return status.value


def cholesky_factor(symmetric: Array) -> Array | None:
    """Return the lower factor, or None if the matrix is not positive definite."""
    factor = np.asfortranarray(np.triu(symmetric).T)
    return None if _overwrite("potrf", factor, b"L") else factor


def inverse_factor(lower: Array) -> Array:
    inverse = np.array(lower, order="F")
    _overwrite("trtri", inverse, b"L", b"N")
    return inverse
