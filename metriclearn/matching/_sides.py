"""This module prepares tables for comparison: their text, TF-IDF vectors and embeddings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils import check_array

from metriclearn._linalg import dense
from metriclearn._typing import Array
from metriclearn.matching._index import Rarity, Vectors, row_bags
from metriclearn.matching._records import Records
from metriclearn.matching._text import Text
from metriclearn.matching._work import Work, blocks_of

MOST_FEATURES = 4096


class Side(NamedTuple):
    """One table, with all that is compared. The embeddings have unit length."""

    records: Records
    vectors: Vectors
    embeddings: Array | None

    @property
    def text(self) -> Text:
        return self.vectors.text


def prepare(
    tables: Sequence[Records],
    texts: Sequence[Sequence[int]],
    embeddings: Sequence[Array | None],
    work: Work,
    rarity: Rarity | None = None,
) -> list[Side]:
    """Hash the tables' text columns, and count their tokens unless ``rarity`` has the counts."""
    n_bytes = sum(len(table.text) for table in tables)
    n_buckets = len(rarity.counts) if rarity else 2 ** int(np.clip(np.log2(n_bytes) + 3, 16, 24))
    hashed = [
        Text(table, np.arange(len(table)), columns, n_buckets)
        for table, columns in zip(tables, texts, strict=True)
    ]
    bags = [row_bags(text, work) for text in hashed]
    rarity = rarity or Rarity(bags, n_buckets)
    vectors = [Vectors(text, own, rarity) for text, own in zip(hashed, bags, strict=True)]
    return [Side(*parts) for parts in zip(tables, vectors, embeddings, strict=True)]


def sentences(records: Records, columns: Sequence[int]) -> Array:
    """Join the cells of each row, for an encoder."""
    blocks = (records.cells(rows)[:, columns] for rows in blocks_of(np.arange(len(records))))
    return np.array([" ".join(filter(None, row)) for block in blocks for row in block], object)


def embed(encoder: Any, texts: Array, work: Work) -> Array:
    def embed_block(block: Array) -> Array:
        encoded = encoder.transform(block.tolist())
        if sparse.issparse(encoded) and encoded.shape[1] > MOST_FEATURES:
            raise ValueError(
                f"The encoder gives {encoded.shape[1]:,} sparse features, past the limit of "
                f"{MOST_FEATURES:,}. Words and n-grams are compared anyway, so it needs no TF-IDF."
            )
        return normalize(check_array(dense(encoded), dtype=np.float32, input_name="encoded rows"))

    return np.vstack(work.map("Embedding", embed_block, blocks_of(texts, 1024), is_serial=True))
