"""This module generates constraints from labels, with metric-learn's interface."""

import warnings
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from metriclearn._threads import start_workers
from metriclearn._typing import Array
from metriclearn._validation import (
    check_complete,
    check_count,
    encode_labels,
    make_generator,
    read_labels,
)
from metriclearn.compat._adapter import DEPRECATED
from metriclearn.constraints import group_by_class, nearest_triplets, pairs_from_labels


def wrap_pairs(X: ArrayLike, constraints: Any) -> tuple[Array, Array]:
    """Form labelled pairs of points from the result of ``positive_negative_pairs``.

    Parameters
    ----------
    X : array-like of shape (n_samples, n_features)
        The points.
    constraints : tuple of four arrays of int
        The two sides of the similar pairs, and then those of the dissimilar pairs.

    Returns
    -------
    pairs : ndarray of shape (n_pairs, 2, n_features)
        The similar pairs, and then the dissimilar ones.
    y : ndarray of shape (n_pairs,)
        The label of each pair: +1 if it is similar and -1 if not.
    """
    a, b, c, d = constraints
    pairs = np.column_stack([np.r_[a, c], np.r_[b, d]])
    return np.asarray(check_complete(X))[pairs], np.repeat([1, -1], [len(a), len(c)])


def _newer(name: str, value: int, old_value: Any) -> int:
    if old_value != DEPRECATED:
        warnings.warn(f"num_{name} has been renamed to n_{name}.", FutureWarning, stacklevel=3)
        value = old_value
    check_count(f"n_{name}", value)
    return value


class Constraints:
    """This class draws pairs, chunks and triplets from labels, with metric-learn's interface.

    Parameters
    ----------
    partial_labels : array-like of shape (n_samples,)
        The class of each point. A negative label means that it is unknown.

    Examples
    --------
    >>> from metriclearn.compat import Constraints
    >>> Constraints([0, 0, -1, 1]).chunks(n_chunks=1).tolist()
    [0, 0, -1, -1]
    """

    def __init__(self, partial_labels: ArrayLike) -> None:
        classes, codes = read_labels(partial_labels)
        self.partial_labels = classes[codes]

    def _known(self) -> tuple[Array, Array]:
        """Return the rows whose label is not negative, and their labels."""
        labels = self.partial_labels.tolist()
        rows = np.flatnonzero([not (isinstance(label, Real) and label < 0) for label in labels])
        return rows, self.partial_labels[rows]

    def positive_negative_pairs(
        self,
        n_constraints: int,
        same_length: bool = False,
        random_state: Any = None,
        num_constraints: Any = DEPRECATED,
    ) -> tuple[Array, Array, Array, Array]:
        """Draw distinct similar and dissimilar pairs.

        Parameters
        ----------
        n_constraints : int
            The number of pairs of each kind. Where fewer exist, all are returned with a warning.
        same_length : bool, default=False
            Whether to return equally many of both kinds even then.
        random_state : int or RandomState, optional
            The seed of the random draws.
        num_constraints : int, default="deprecated"
            The former name of ``n_constraints``.

        Returns
        -------
        a, b, c, d : ndarray of int
            Row indices, where ``a[i]`` and ``b[i]`` are similar and ``c[i]`` and ``d[i]`` are not.
        """
        (rows, labels), count = self._known(), _newer("constraints", n_constraints, num_constraints)
        pairs, same = pairs_from_labels(labels, count, random_state=random_state)
        similar, dissimilar = rows[pairs[same]], rows[pairs[~same]]
        if (fewest := min(len(similar), len(dissimilar))) < count:
            warnings.warn(f"Only {fewest} pairs of one kind exist, not {count}.", stacklevel=2)
        kept = slice(fewest if same_length else None)
        return similar[kept, 0], similar[kept, 1], dissimilar[kept, 0], dissimilar[kept, 1]

    def chunks(
        self,
        n_chunks: int = 100,
        chunk_size: int = 2,
        random_state: Any = None,
        num_chunks: Any = DEPRECATED,
    ) -> Array:
        """Draw disjoint chunks, each of which holds points of one class.

        Parameters
        ----------
        n_chunks : int, default=100
            The number of chunks to draw.
        chunk_size : int, default=2
            The number of points in a chunk.
        random_state : int or RandomState, optional
            The seed of the random draws.
        num_chunks : int, default="deprecated"
            The former name of ``n_chunks``.

        Returns
        -------
        ndarray of int, of shape (n_samples,)
            The chunk of each point, or -1 for none.
        """
        (rows, labels), count = self._known(), _newer("chunks", n_chunks, num_chunks)
        check_count("chunk_size", chunk_size)
        generator, possible = make_generator(random_state), []
        for label in np.unique(labels):
            members = generator.permutation(rows[labels == label])
            possible += list(members[len(members) % chunk_size :].reshape(-1, chunk_size))
        if len(possible) < count:
            raise ValueError(
                f"The labels allow {len(possible)} chunks of {chunk_size} rows, not {count}. "
                "Lower n_chunks or chunk_size."
            )
        numbers = np.full(len(self.partial_labels), -1)
        numbers[generator.permutation(possible)[:count]] = np.arange(count)[:, None]
        return numbers

    def generate_knntriplets(self, X: ArrayLike, k_genuine: int, k_impostor: int) -> Array:
        """Join each point's nearest points of its class with its nearest points of other classes.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The points.
        k_genuine : int
            The number of nearest points of its own class that each point is joined with.
        k_impostor : int
            The number of nearest points of other classes that each point is joined with.

        Returns
        -------
        ndarray of int, of shape (n_triplets, 3)
            The row indices of the anchor, the positive and the negative.
        """
        check_count("k_genuine", k_genuine)
        check_count("k_impostor", k_impostor)
        points, (rows, labels) = check_array(check_complete(X), dtype=np.float64), self._known()
        if len(points) != len(self.partial_labels):
            raise ValueError(f"X has {len(points)} rows for {len(self.partial_labels)} labels.")
        classes = group_by_class(encode_labels(labels)[1])
        rows = rows[classes.order]
        with start_workers(None) as workers:
            return rows[nearest_triplets(points[rows], classes, k_genuine, k_impostor, workers)]


def default_constraints(
    y: Any, n_samples: int, n_constraints: int | None
) -> tuple[Constraints, int]:
    """Return a generator, and a count that defaults to 20 times the squared number of classes."""
    classes, codes = encode_labels(y, n_samples)
    return Constraints(classes[codes]), n_constraints or 20 * len(classes) ** 2
