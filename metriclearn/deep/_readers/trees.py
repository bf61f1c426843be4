"""This module numbers the symbols of trees, and lays a batch of trees out level by level."""

import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from metriclearn._typing import Array
from metriclearn.deep._readers.samples import BatchLoader
from metriclearn.deep._readers.syntax import Preorder, read_trees

MAX_SYMBOLS = 20_000
# Other symbols share this many vectors, so that unseen ones still differ from each other.
N_UNKNOWN_BUCKETS = 1024


def _binary_nodes(tree: Preorder, number: Callable[[str], int]) -> Array:
    """Give each node its symbol, whether it is added, its depth, and its left and right child.

    Added nodes halve a longer list of children until two are left. A missing child is -1.
    """
    nodes: list[list[int]] = []
    # The parent, the side, the depth and the number of children of each place yet to be filled.
    places, listed = [(-1, 0, 0, 1)], iter(tree)
    while places:
        parent, side, depth, n_children = places.pop()
        if n_children > 1:
            nodes.append([nodes[parent][0], 1, depth, -1, -1])
        else:
            symbol, n_children = next(listed)
            nodes.append([number(symbol), 0, depth, -1, -1])
        if parent >= 0:
            nodes[parent][side] = len(nodes) - 1
        halves = (4, n_children // 2), (3, n_children - n_children // 2)
        places += [(len(nodes) - 1, side, depth + 1, size) for side, size in halves if size]
    return np.array(nodes, np.int32)


def _by_level(trees: list[Array]) -> tuple[Tensor, Tensor]:
    """Return a batch as ``TreeNetwork`` takes it."""
    sizes = np.array([len(tree) for tree in trees])
    owners, roots = np.arange(len(trees)).repeat(sizes), (sizes.cumsum() - sizes).repeat(sizes)
    symbols, is_added, depths, *sides = np.vstack(trees).T.astype(np.int64)
    levels, is_leaf = depths.max() - depths, sides[0] < 0
    order = np.lexsort((is_leaf, levels))
    counts = np.bincount(2 * levels + is_leaf, minlength=2 * depths.max() + 2).reshape(-1, 2)
    places = 1 + order.argsort() - np.searchsorted(levels[order], levels)
    children = [np.where(side < 0, 0, places[roots + side]) for side in sides]
    nodes = np.column_stack([symbols, is_added, *children, owners])[order]
    return torch.from_numpy(nodes), torch.from_numpy(counts)


@dataclass
class TreeReader:
    """This reader numbers the commonest symbols that several trees have, and hashes the others."""

    symbols: list[str]

    @classmethod
    def fit(cls, samples: Any) -> Self:
        counts = Counter(symbol for tree in read_trees(samples) for symbol in dict(tree))
        return cls([symbol for symbol, count in counts.most_common(MAX_SYMBOLS) if count > 1])

    @property
    def n_symbols(self) -> int:
        return len(self.symbols) + N_UNKNOWN_BUCKETS

    def open(self, samples: Any) -> BatchLoader:
        known = {symbol: number for number, symbol in enumerate(self.symbols)}

        @cache
        def number(symbol: str) -> int:
            bucket = zlib.crc32(symbol.encode(errors="surrogatepass")) % N_UNKNOWN_BUCKETS
            return known.get(symbol, len(known) + bucket)

        trees = [_binary_nodes(tree, number) for tree in read_trees(samples)]
        return BatchLoader(len(trees), lambda rows: _by_level([trees[row] for row in rows]))
