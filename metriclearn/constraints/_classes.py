"""This module groups rows by class, so that each class is a range of positions."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from metriclearn._linalg import content_keys
from metriclearn._typing import Array, Samples
from metriclearn.distances import starts_of


class ClassRanges(NamedTuple):
    """This orders the rows so that class c is ``order[bounds[c]:bounds[c + 1]]``."""

    order: Array
    bounds: Array

    @property
    def sizes(self) -> Array:
        return np.diff(self.bounds)

    def of_each_row(self) -> Array:
        """Return the start and the end of the class at each position."""
        return np.repeat(np.column_stack([self.bounds[:-1], self.bounds[1:]]), self.sizes, axis=0)


def group_by_class(codes: Array, order: Array | None = None) -> ClassRanges:
    """Group the rows by class, keeping their ``order`` within each.

    Classes are ordered by their first rows, so their names have no effect.
    """
    order = np.arange(len(codes)) if order is None else order
    _, first_seen, inverse = np.unique(codes[order], return_index=True, return_inverse=True)
    ranks = np.argsort(np.argsort(first_seen))[inverse]
    return ClassRanges(order[np.argsort(ranks, kind="stable")], starts_of(np.bincount(ranks)))


def order_by_content(X: Samples) -> Array:
    """Order the rows by their values, so that ties break the same way after any shuffle."""
    return np.argsort(content_keys(X), kind="stable")


def linked_groups(links: Array, n_nodes: int) -> Array:
    """Number the nodes so that linked ones share a number."""
    graph = sparse.coo_array((np.ones(len(links)), tuple(links.T)), shape=(n_nodes, n_nodes))
    return connected_components(graph, directed=False)[1]
