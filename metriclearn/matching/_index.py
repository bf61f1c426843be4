"""This module finds each row's most similar rows, at a cost that does not grow with the tables.

An inverted index proposes rows from a bounded number of postings of the query's rarest keys, and
the cosine of TF-IDF on words and 3-grams then ranks the proposals.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from metriclearn._kernels import records as kernels
from metriclearn._typing import Array
from metriclearn.matching._text import Bags, Text, zeros
from metriclearn.matching._work import Work, blocks_of

POSTINGS_PER_QUERY = 3000
# Short n-grams survive typing errors, and long ones stay rare in large tables.
KEY_SIZES = (3, 5)


def row_bags(text: Text, work: Work) -> Bags:
    return Bags.join(work.map("Hashing", text.bags, blocks_of(np.arange(text.n_rows))))


class Rarity:
    """The number of rows that hold each hashed token, and its inverse document frequency."""

    def __init__(self, bags: Sequence[Bags], n_buckets: int) -> None:
        self.counts = np.zeros(n_buckets, np.int32)
        for each in bags:
            np.add.at(self.counts, each.tokens, np.int32(1))
        n_rows = sum(len(each.starts) - 1 for each in bags)
        # It runs from near 0 to 1 whatever the size of the tables.
        self.idf = (np.log((n_rows + 1) / self.counts.clip(1)) / np.log(n_rows + 1)).astype("f4")
        self._squares = self.idf**2

    def products(self, bags: Bags, others: Bags, rows: Array, other_rows: Array) -> Array:
        """Return the inner products of the TF-IDF vectors of some pairs of bags."""
        rows, other_rows = (np.ascontiguousarray(each, np.int64) for each in (rows, other_rows))
        seen = zeros(len(self.counts))
        return kernels.shared_weights(*bags, *others, rows, other_rows, self._squares, seen)

    def norms(self, bags: Bags) -> Array:
        rows = np.arange(len(bags.starts) - 1)
        return np.sqrt(self.products(bags, bags, rows, rows)).clip(1e-6)


class Vectors:
    """The TF-IDF vectors of a table's rows."""

    def __init__(self, text: Text, bags: Bags, rarity: Rarity) -> None:
        self.text, self.bags, self.rarity, self.norms = text, bags, rarity, rarity.norms(bags)

    def cosines(self, rows: Array, other: "Vectors", other_rows: Array) -> Array:
        products = self.rarity.products(self.bags, other.bags, rows, other_rows)
        return products / (self.norms[rows] * other.norms[other_rows])

    def keys(self, rows: Array) -> Bags:
        return self.text.bags(rows, sizes=KEY_SIZES, counts=self.rarity.counts)


class Index:
    """The rows of a table that hold each key."""

    def __init__(self, vectors: Vectors, work: Work) -> None:
        self._vectors, text = vectors, vectors.text
        starts, keys = Bags.join(
            work.map("Indexing", vectors.keys, blocks_of(np.arange(text.n_rows)))
        )
        starts = starts.astype(np.int32 if starts[-1] < 2**31 else np.int64)
        holds = np.ones(len(keys), bool), keys, starts
        postings = sparse.csr_array(holds, shape=(text.n_rows, text.n_buckets)).tocsc()
        self._postings = postings.indptr, postings.indices

    def search(self, queries: Vectors, k: int, work: Work) -> tuple[Array, Array]:
        """Return each query's k most similar rows and their cosines, padded with -1 and 0.

        A row of the indexed table does not find itself.
        """
        n_proposed, budget = 2 * k + 20, max(POSTINGS_PER_QUERY, 100 * k)

        def search_block(rows: Array) -> tuple[Array, Array]:
            found = kernels.search_postings(
                *queries.keys(rows), *self._postings, self._vectors.norms, budget, n_proposed
            )
            if queries is self._vectors:
                found[found == rows[:, None]] = -1
            cosines, is_found = np.zeros(found.shape, np.float32), found >= 0
            asking = rows[is_found.nonzero()[0]]
            cosines[is_found] = queries.cosines(asking, self._vectors, found[is_found])
            found[cosines == 0] = -1
            order = np.argsort(-cosines, axis=1, kind="stable")[:, :k]
            return np.take_along_axis(found, order, 1), np.take_along_axis(cosines, order, 1)

        blocks = blocks_of(np.arange(queries.text.n_rows), 1024)
        found, cosines = zip(*work.map("Searching", search_block, blocks), strict=True)
        return np.vstack(found), np.vstack(cosines)
