"""This module draws stratified samples of rows, whose loss stands in for that of all rows."""

import numpy as np

from metriclearn._typing import Array


def _evenly_spaced(n_rows: int, size: int, generator: np.random.Generator) -> Array:
    size = min(size, n_rows)
    return (np.arange(size) * n_rows + generator.integers(n_rows)) // size


def stratified_rows(strata: Array, size: int, generator: np.random.Generator) -> Array:
    """Draw rows so that each class, or each range of a number, gets its share to within one."""
    order = np.lexsort((generator.random(len(strata)), strata))
    return np.sort(order[_evenly_spaced(len(strata), size, generator)])


def stratified_counts(counts: Array, size: int, generator: np.random.Generator) -> Array:
    """Share a sample among groups with these counts. Any run of groups is right to within one."""
    drawn = _evenly_spaced(int(counts.sum()), size, generator)
    return np.bincount(np.searchsorted(np.cumsum(counts), drawn, "right"), minlength=len(counts))
