"""This module reads queries and documents, which are embeddings or strings for an encoder."""

from typing import Any

import numpy as np
from scipy import sparse

from metriclearn._linalg import content_keys, dense
from metriclearn._typing import Array
from metriclearn.distances import document_blocks
from metriclearn.metrics import queries_of, read_embeddings, read_matches

# The fit holds a few dozen square matrices of this side.
MOST_FEATURES = 4096


def check_n_features(n_features: int) -> None:
    if n_features > MOST_FEATURES:
        raise ValueError(
            f"The embeddings have {n_features:,} features, past the limit of "
            f"{MOST_FEATURES:,}. Reduce them first, with PCA or TruncatedSVD."
        )


def column_names(samples: Any) -> list[str]:
    """Return a frame's column names if they are all strings, and otherwise none."""
    names = list(getattr(samples, "columns", ()))
    return names if all(isinstance(name, str) for name in names) else []


def check_columns(name: str, samples: Any, expected: list[str]) -> None:
    if expected and column_names(samples) not in ([], expected):
        raise ValueError(
            f"The columns of the {name} must be those of the fit, in the same order: "
            f"{expected!r:.200}."
        )


def read_texts(name: str, samples: Any) -> list[str]:
    if isinstance(samples, str | bytes | dict | set) or getattr(samples, "ndim", 1) != 1:
        raise ValueError(
            f"With an encoder, {name} must be a list of strings, even if there is only one. "
            "Join a table's columns into one string for each row."
        )
    texts = list(samples)
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(
                f"With an encoder, {name} must be strings, but row {row} is {text!r:.60}. "
                "Give a missing text as an empty string."
            )
    return list(map(str, texts))


def read_vectors(name: str, samples: Any) -> Array:
    is_list = isinstance(samples, list | tuple | str) or getattr(samples, "ndim", 2) == 1
    if is_list and isinstance(next(iter(samples), None), str):
        raise ValueError(
            f"The {name} are strings, which need an encoder. Pass embeddings, or use "
            'RetrievalAdapter(encoder=Pretrained("sentence-transformers/all-MiniLM-L6-v2")).'
        )
    return read_embeddings(name, samples)


def encode(encoder: Any, name: str, texts: list[str]) -> Array:
    """Embed "queries" or "documents", by the encoder's own method for them if it has one."""
    transform = getattr(encoder, f"transform_{name}", encoder.transform)
    if sparse.issparse(encoded := transform(texts)):
        check_n_features(encoded.shape[1])
    return read_embeddings(f"the encoded {name}", dense(encoded))


def originals_of(samples: Array | list[str]) -> Array:
    """Give each embedding or string a number, which only its copies share."""
    if isinstance(samples, list):
        return np.unique(np.array(samples, object), return_inverse=True)[1]
    keys = np.empty(len(samples))
    for block in document_blocks(samples):
        keys[block] = content_keys(samples[block])
    return keys


def merge_queries(keys: Array, matches: sparse.csr_array) -> tuple[Array, sparse.csr_array]:
    """Return one row for each distinct key among the matched queries, and the matches of each.

    A copy of a held-out query among the training queries would make any learning look good.
    """
    rows = queries_of(matches)
    _, first, merged = np.unique(keys[rows], return_index=True, return_inverse=True)
    if len(first) < 2:
        raise ValueError("pairs must match at least two different queries, to hold one out.")
    pairs = np.column_stack([merged, matches.indices])
    return rows[first], read_matches(pairs, matches.data, len(first), matches.shape[1])
