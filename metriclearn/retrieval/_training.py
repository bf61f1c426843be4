"""This module learns the maps by stochastic descent on a softmax over each batch's documents."""

from collections.abc import Iterator
from itertools import count

import numpy as np
from scipy import sparse

from metriclearn._linalg import principal_axes
from metriclearn._typing import Array
from metriclearn.metrics import queries_of
from metriclearn.retrieval._maps import Maps, lengths, unit_rows

BATCH_QUERIES = 256
MOST_BATCH_DOCUMENTS = 2048
# Means and scatter matrices are estimated from at most this many rows.
MOST_SAMPLED = 20_000
# The inverse temperature of the softmax, for each value of ``side``.
SHARPNESS = {"both": 17.0, "query": 25.0}
# The length left to the embeddings' common mean, relative to their spread around it.
MEAN_KEPT = {"both": 0.2, "query": 0.5}
# A step changes a map by about this share of the identity's Frobenius norm.
LEARNING_RATE = 0.06
MOMENTUM = 0.9
# Each map also follows this share of the other's gradient, so they part only on evidence.
COUPLING = 0.5


def sample_rows(n_rows: int, most: int, generator: np.random.Generator) -> Array:
    """Draw up to ``most`` distinct rows, in the rising order that suits a memmap."""
    return np.sort(generator.choice(n_rows, min(most, n_rows), replace=False))


def _shrunk_power(scatter: Array, exponent: float) -> Array:
    """Return (S / mean eigenvalue + I) to a power, scaled to a mean eigenvalue of 1."""
    values, vectors = principal_axes(scatter.astype(np.float64))
    factors = (values / max(values.mean(), 1e-12) + 1) ** exponent
    return ((vectors * (factors / factors.mean())) @ vectors.T).astype(np.float32)


def _mean_shrinker(mean: Array, kept: float) -> Array:
    """Return the map that shortens the direction which all embeddings share.

    Some models put every cosine between 0.7 and 0.9. After this map, one temperature suits all.
    """
    share = max(float(mean @ mean), 1e-12)
    factor = np.clip(kept * np.sqrt(max(1 - share, 0) / share), 0.01, 1)
    return (np.eye(len(mean)) - (1 - factor) / share * np.outer(mean, mean)).astype(np.float32)


def softmax_slopes(logits: Array, targets: Array) -> Array:
    """Differentiate the cross-entropy of each query's softmax by the logits."""
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True) - targets


def through_normalisation(gradient: Array, unit: Array, length: Array) -> Array:
    """Carry a gradient back from unit rows to the rows that were divided by ``length``."""
    return (gradient - unit * np.einsum("ij,ij->i", gradient, unit)[:, None]) / length[:, None]


class Trainer:
    """A trainer holds the matched rows in a well-conditioned basis, for fits on any of the queries.

    Inside, a map multiplies rows from the right, and ``maps`` turns it into components. ``own``
    has the row of the corpus that each query is, or -1.
    """

    def __init__(
        self,
        queries: Array,
        own: Array,
        documents: Array,
        matches: sparse.csr_array,
        side: str,
        n_components: int,
        generator: np.random.Generator,
    ) -> None:
        self._side, self._n_components, self._generator = side, n_components, generator
        self._own, self._matched = own, np.unique(matches.indices)
        samples = [
            unit_rows(rows[sample_rows(len(rows), MOST_SAMPLED, generator)])
            for rows in (queries, documents)
        ]
        self._raw_scatters = np.stack([rows.T @ rows / len(rows) for rows in samples])
        mean = np.mean([rows.mean(axis=0) for rows in samples], axis=0)
        self._shrinker = _mean_shrinker(mean, MEAN_KEPT[side])
        self._queries = unit_rows(unit_rows(queries) @ self._shrinker)
        found = documents[self._matched].astype(np.float32)
        self._documents = self._unit_documents = unit_rows(found @ self._shrinker)
        if side == "query":
            # Undoing the shrinker on the documents keeps the inner products of the user's index.
            self._expander = np.linalg.inv(self._shrinker)
            self._documents = found @ self._expander / lengths(found @ self._shrinker).mean()
        scatter = self._shrinker @ self._raw_scatters.sum(axis=0) @ self._shrinker
        # Preconditioning the rows, not the gradient, keeps a step free of any d³ product.
        preconditioner = _shrunk_power(scatter, -1)
        self._query_directions = self._queries @ preconditioner
        self._document_directions = self._documents @ preconditioner

    def _whitening(self, matches: sparse.csr_array) -> Array:
        """Return the start, which shrinks the directions in which matches differ."""
        pairs = sample_rows(matches.nnz, MOST_SAMPLED, self._generator)
        differences = self._queries[queries_of(matches)[pairs]]
        differences -= self._unit_documents[matches.indices[pairs]]
        scatter = (differences.T * matches.data[pairs]) @ differences
        whitening = _shrunk_power(scatter, -0.5 if self._side == "both" else -1)
        some = self._queries[sample_rows(len(self._queries), BATCH_QUERIES, self._generator)]
        return whitening / lengths(some @ whitening).mean()

    def _batches(self, known: sparse.csr_array) -> Iterator[tuple[Array, Array, Array]]:
        """Yield queries, the documents that match any of them, and each query's target weights."""
        rows = np.flatnonzero(np.diff(known.indptr))
        while True:
            shuffled = self._generator.permutation(rows)
            for batch in np.array_split(shuffled, -(-len(rows) // BATCH_QUERIES)):
                matches = known[batch]
                documents = np.unique(matches.indices)
                if len(documents) > MOST_BATCH_DOCUMENTS:
                    one_each = self._generator.integers(matches.indptr[:-1], matches.indptr[1:])
                    drawn = sample_rows(len(documents), MOST_BATCH_DOCUMENTS, self._generator)
                    documents = np.union1d(matches.indices[one_each], documents[drawn])
                grades = matches[:, documents].toarray()
                yield batch, documents, grades / grades.sum(axis=1, keepdims=True)

    def _gradients(self, weights: Array, batch: Array, documents: Array, targets: Array) -> Array:
        queries, found = self._queries[batch] @ weights[0], self._documents[documents]
        queries /= (query_lengths := lengths(queries))[:, None]
        if self._side == "both":
            found = found @ weights[1]
            found /= (document_lengths := lengths(found))[:, None]
        logits = SHARPNESS[self._side] * (queries @ found.T)
        logits[self._own[batch, None] == self._matched[documents]] = -np.inf
        slopes = softmax_slopes(logits, targets)
        by_query = through_normalisation(slopes @ found, queries, query_lengths)
        first = self._query_directions[batch].T @ by_query
        if self._side == "query":
            return first[None]
        by_document = through_normalisation(slopes.T @ queries, found, document_lengths)
        second = self._document_directions[documents].T @ by_document
        return np.stack([first + COUPLING * second, second + COUPLING * first])

    def descend(self, matches: sparse.csr_array) -> Iterator[Array]:
        """Train on these matches without end. Yield the start, and then the average of the steps.

        The step is that of Adam, with one second moment for all weights so that it does not
        depend on the embeddings' axes.
        """
        known = (matches[:, self._matched] / matches.max()).astype(np.float32)
        weights = np.stack([self._whitening(known)] * (2 if self._side == "both" else 1))
        rate = LEARNING_RATE * min(weights.shape[1], 512) ** 0.5
        average, velocity, power = weights.copy(), np.zeros_like(weights), 0.0
        yield average
        for step, batch in zip(count(1), self._batches(known)):
            gradients = self._gradients(weights, *batch)
            velocity += (1 - MOMENTUM) * (gradients - velocity)
            power += (float(np.vdot(gradients, gradients)) / len(weights) - power) / min(step, 100)
            weights -= rate / (1 - MOMENTUM**step) / (power**0.5 + 1e-6) * velocity
            average = average + 2 / (step + 1) * (weights - average)
            yield average

    def maps(self, weights: Array, alpha: float) -> Maps:
        """Return the components of (W + alpha I) / (1 + alpha), for each trained map W.

        Fewer components keep the leading principal axes of the mapped queries and documents.
        """
        learned = self._shrinker @ weights
        if self._side == "query":
            learned = learned @ self._expander
        kept = 1 / (1 + alpha)
        blended = kept * learned + (1 - kept) * np.eye(len(self._shrinker), dtype=np.float32)
        if self._n_components < len(self._shrinker):
            scatter = (blended.transpose(0, 2, 1) @ self._raw_scatters @ blended).sum(axis=0)
            blended = blended @ principal_axes(scatter)[1][:, : self._n_components]
        return Maps(*(np.ascontiguousarray(matrix.T) for matrix in blended))
