"""This module measures lexical similarity, as the cosine of TF-IDF on character n-grams."""

import re
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer, strip_accents_unicode

from metriclearn._schema import check_fields
from metriclearn._typing import Array

# Building the index takes about 50 bytes for each character of the corpus.
MOST_CHARACTERS = 10**8
_FIELDS = ("terms", "idf", "weights", "documents", "starts", "folds_accents")


def _normalise(text: str, folds_accents: bool) -> str:
    """Join the parts of a compound, so that "KX-12" matches "kx12"."""
    text = strip_accents_unicode(text) if folds_accents else text
    return re.sub(r"(?<=\w)[-./](?=\w)", "", text.lower())


def _vectorizer(terms: list[str] | None = None, folds_accents: bool = True) -> TfidfVectorizer:
    return TfidfVectorizer(
        analyzer="char_wb",
        ngram_range=(2, 4),
        preprocessor=partial(_normalise, folds_accents=folds_accents),
        sublinear_tf=True,
        vocabulary=terms,
        dtype=np.float32,
    )


class LexicalIndex:
    """An inverted index holds a row for each n-gram and a column for each document."""

    def __init__(self, vectorizer: TfidfVectorizer, postings: sparse.csr_array) -> None:
        self._vectorizer, self._postings = vectorizer, postings

    @classmethod
    def build(cls, documents: list[str], queries: list[str]) -> "LexicalIndex":
        """Index the documents. The queries count in the IDF, which mutes their stock phrases."""
        if (n_characters := sum(map(len, documents))) > MOST_CHARACTERS:
            raise ValueError(
                f"The documents hold {n_characters:,} characters, and lexical similarity is "
                f"limited to {MOST_CHARACTERS:,}. Pass lexical_weight=0, or shorter documents."
            )
        vectorizer = _vectorizer()
        vectors = vectorizer.fit_transform([*documents, *queries])[: len(documents)]
        return cls(vectorizer, sparse.csr_array(vectors.T))

    def scores(self, queries: list[str]) -> Array:
        return (self._vectorizer.transform(queries) @ self._postings).toarray()

    def to_fields(self) -> dict[str, Any]:
        terms, postings = self._vectorizer.get_feature_names_out().tolist(), self._postings
        values = terms, self._vectorizer.idf_, postings.data, postings.indices, postings.indptr
        return dict(zip(_FIELDS[:-1], values, strict=True)) | self._vectorizer.preprocessor.keywords

    @classmethod
    def from_fields(cls, fields: dict[str, Any], n_documents: int) -> "LexicalIndex":
        check_fields("lexical index", fields, _FIELDS)
        terms, idf, *arrays, folds_accents = (fields[name] for name in _FIELDS)
        vectorizer = _vectorizer(terms, folds_accents)
        vectorizer.idf_ = idf
        postings = sparse.csr_array(tuple(arrays), shape=(len(terms), n_documents))
        postings.check_format()  # SciPy's compiled products trust the indices
        return cls(vectorizer, postings)
