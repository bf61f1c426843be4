"""Rows grouped by class, so that a class is a range of positions."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from metriclearn._linalg import content_keys
from metriclearn._typing import Array, Samples
from metriclearn.distances._pair_list import starts_of


class ClassRanges(NamedTuple):
    """Class c holds the rows ``order[bounds[c]:bounds[c + 1]]``."""

    order: Array
    bounds: Array

    @property
    def sizes(self) -> Array:
        return np.diff(self.bounds)

    def of_each_row(self) -> Array:
        """For each position, the start and the end of its class."""
        return np.repeat(np.column_stack([self.bounds[:-1], self.bounds[1:]]), self.sizes, axis=0)


def group_by_class(codes: Array, order: Array | None = None) -> ClassRanges:
    """Rows keep their ``order`` in a class. Classes follow their first rows, not their names."""
    order = np.arange(len(codes)) if order is None else order
    _, first_seen, inverse = np.unique(codes[order], return_index=True, return_inverse=True)
    ranks = np.argsort(np.argsort(first_seen))[inverse]
    return ClassRanges(order[np.argsort(ranks, kind="stable")], starts_of(np.bincount(ranks)))


def order_by_content(X: Samples) -> Array:
    """An order of the rows that shuffling does not change, so ties always break the same way."""
    return np.argsort(content_keys(X), kind="stable")


def linked_groups(links: Array, n_nodes: int) -> Array:
    """Number the nodes so that linked ones share a number."""
    graph = sparse.coo_array((np.ones(len(links)), tuple(links.T)), shape=(n_nodes, n_nodes))
    return connected_components(graph, directed=False)[1]
