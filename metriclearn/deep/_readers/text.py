"""This module reads text as weighted words, word bigrams and character n-grams."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy import sparse
from sklearn import config_context
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize

from metriclearn._typing import Array, Samples
from metriclearn.deep._readers.samples import BatchLoader, as_strings, evenly_spaced_rows

MAX_TERMS = 100_000
# Terms outside the vocabulary share this many vectors, so that unseen texts still differ.
N_UNKNOWN_BUCKETS = 2048
_N_HASHES = 2**22


@config_context(transform_output="default")  # a frame cannot hold sparse terms
def _hashed(strings: list[str]) -> Samples:
    shared = {"n_features": _N_HASHES, "alternate_sign": False, "norm": None, "binary": True}
    words = HashingVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), **shared)
    characters = HashingVectorizer(analyzer="char_wb", ngram_range=(2, 4), **shared)
    # Cutting each distinct word into n-grams once is several times faster.
    counter = DictVectorizer(sort=False)
    uses = counter.fit_transform(dict.fromkeys(["", *text.split()], 1) for text in strings)
    parts = characters.transform(counter.feature_names_)
    # A sparse product takes time for every column, so the empty ones are left out of it.
    hashes, columns = np.unique(parts.indices, return_inverse=True)
    found = uses @ sparse.csr_array(
        (parts.data, columns, parts.indptr), (parts.shape[0], len(hashes))
    )
    found.sort_indices()
    whole = words.transform(strings)
    return 2 * whole + sparse.csr_array(
        (np.ones(found.nnz), hashes[found.indices], found.indptr), whole.shape
    )


@dataclass
class TextReader:
    """This reader weighs the commonest hashed terms by their inverse document frequency."""

    hashes: Array
    weights: Array

    @classmethod
    def fit(cls, samples: Any) -> Self:
        strings = as_strings(samples)
        strings = [strings[row] for row in evenly_spaced_rows(len(strings), 100_000)]
        hashes, counts = np.unique(_hashed(strings).indices, return_counts=True)
        if len(hashes) == 0:
            raise ValueError("Every text is empty, so there is no distance to learn.")
        common = np.sort(np.argsort(-counts, kind="stable")[:MAX_TERMS])
        return cls(hashes[common], 1 + np.log(len(strings) / counts[common]))

    @property
    def n_terms(self) -> int:
        return len(self.hashes) + N_UNKNOWN_BUCKETS

    def open(self, samples: Any) -> BatchLoader:
        terms = _hashed(as_strings(samples))
        found = np.searchsorted(self.hashes, terms.indices).clip(max=len(self.hashes) - 1)
        is_known = self.hashes[found] == terms.indices
        terms.data *= np.where(is_known, self.weights[found], 1)
        terms = normalize(terms).astype(np.float32)
        terms.indices[:] = np.where(
            is_known, found, self.n_terms - 1 - terms.indices % N_UNKNOWN_BUCKETS
        )

        def take(rows: Array) -> tuple[torch.Tensor, ...]:
            part = terms[rows]
            return tuple(map(torch.from_numpy, (part.indices, part.indptr[:-1], part.data)))

        return BatchLoader(terms.shape[0], take)
