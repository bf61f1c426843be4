"""This module bounds the rounding error of the matrix product that rules references out."""

import numpy as np
from numpy.typing import DTypeLike

from metriclearn._linalg import squared_norms
from metriclearn._typing import Array


class RoundingBound:
    """A bound prepares both sides of a product, so that it never overstates a distance.

    A reference r is stored as (r, -h(r)) and a query q as (q, 1), where h is ``half_norms``. Then
    h(q) less their product is at most ``half_scale`` times ‖q - r‖², however ``dtype`` rounds.
    """

    def __init__(self, n_columns: int, dtype: DTypeLike) -> None:
        self._dtype: np.dtype = np.dtype(dtype)
        self.relative_error = (n_columns + 8) * float(np.finfo(self._dtype.name).eps)
        self.half_scale = 0.5 + self.relative_error

    def half_norms(self, rows: Array) -> Array:
        """Return ‖row‖² / 2, less the worst rounding error."""
        return squared_norms(rows.astype(np.float64, copy=False)) * (0.5 - self.relative_error)

    def probes(self, queries: Array) -> tuple[Array, Array]:
        """Return the queries' side of the product, and their half norms."""
        limits = np.finfo(self._dtype)
        half_norms = self.half_norms(queries) - 64 * float(limits.tiny)
        # A query too far away for the product's type is measured against every reference.
        is_distant = half_norms > float(limits.max) / 32
        half_norms[is_distant] = -np.inf
        probes = np.ones((len(queries), queries.shape[1] + 1), self._dtype)
        probes[:, :-1] = np.where(is_distant[:, None], 0, queries)
        return probes, half_norms
