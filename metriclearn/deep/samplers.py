"""This module draws batches in which every loss finds positives and negatives."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._typing import Array
from metriclearn._validation import check_count, encode_labels, make_generator
from metriclearn.constraints import NO_TWO_ALIKE, group_by_class


class BalancedBatchSampler:
    """A balanced sampler draws several rows from each of several classes for every batch.

    It suits a DataLoader's ``batch_sampler``. A class's chance grows with the root of its size.
    Classes of one row serve as negatives, in at most a quarter of a batch.

    Parameters
    ----------
    y : array-like of shape (n_samples,)
        The class of each row.
    batch_size : int, default=128
        The number of rows in a batch, at least 4. It is less only if the classes run out of rows.
    n_per_class : int, default=4
        The number of rows from each class, or more where classes are too few to fill a batch.
    domains : array-like of bool, of shape (n_samples,), optional
        The domain of each row. A class's rows are then drawn from both domains in turn.
    random_state : int, RandomState or Generator, optional
        The seed of the draws.

    Attributes
    ----------
    n_per_class : int
        The number of rows that it draws from a class that has so many.
    hard_negatives : ndarray of shape (n_samples, k) or None
        Set it to the result of :func:`~metriclearn.deep.miners.closest_dissimilar`. Every drawn
        class is then followed by a close row of another class, with rows of that row's class.

    Examples
    --------
    >>> from metriclearn.deep.samplers import BalancedBatchSampler
    >>> sampler = BalancedBatchSampler([0, 1, 2, 3] * 4, batch_size=8, random_state=0)
    >>> [len(rows) for rows in sampler]
    [8, 8]
    """

    def __init__(
        self,
        y: ArrayLike,
        batch_size: int = 128,
        n_per_class: int = 4,
        *,
        domains: ArrayLike | None = None,
        random_state: Any = None,
    ) -> None:
        for name, value, least in (("batch_size", batch_size, 4), ("n_per_class", n_per_class, 2)):
            check_count(name, value)
            if value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}.")
        classes = group_by_class(encode_labels(y)[1])
        if classes.sizes.max() < 2:
            raise ValueError(NO_TWO_ALIKE)
        self._classes, self._sizes, self.batch_size = classes, classes.sizes, batch_size
        self._class_of = np.repeat(np.arange(len(self._sizes)), self._sizes)[
            classes.order.argsort()
        ]
        fills_batch = -(-batch_size // np.count_nonzero(self._sizes > 1))
        self.n_per_class = min(max(n_per_class, int(fills_batch)), batch_size // 2)
        self._domains = None if domains is None else np.asarray(domains, dtype=bool)
        self.generator = make_generator(random_state)
        self.hard_negatives: Array | None = None

    def _rows_of(self, label: int) -> Array:
        members = self._classes.order[slice(*self._classes.bounds[label : label + 2])]
        if self._domains is None:
            count = min(self.n_per_class, len(members))
            return members[self.generator.choice(len(members), count, replace=False)]
        members = self.generator.permutation(members)
        sides = self._domains[members]
        turns = np.where(sides, np.cumsum(sides), np.cumsum(~sides))
        return members[np.argsort(turns, kind="stable")[: self.n_per_class]]

    def _class_order(self) -> Array:
        """Draw enough classes for a batch. The first has positives, and singletons are few."""
        arrivals = self.generator.exponential(size=len(self._sizes)) / np.sqrt(self._sizes)
        singletons = np.flatnonzero(self._sizes == 1)
        most = self.batch_size // 4
        if len(singletons) > most:
            arrivals[singletons[np.argpartition(arrivals[singletons], most)[most:]]] = np.inf
        arrivals[np.where(self._sizes > 1, arrivals, np.inf).argmin()] = -1
        count = min(self.batch_size, int(np.isfinite(arrivals).sum()))
        earliest = np.argpartition(arrivals, count - 1)[:count]
        return earliest[np.argsort(arrivals[earliest])]

    def draw(self) -> Array:
        """Draw one batch.

        Returns
        -------
        ndarray of shape (batch_size,)
            The row indices of the batch.
        """
        chosen: dict[int, Array] = {}
        n_rows = 0
        for label in self._class_order().tolist():
            if n_rows >= self.batch_size:
                break
            if label in chosen:
                continue
            rows = chosen[label] = self._rows_of(label)
            n_rows += len(rows)
            if self.hard_negatives is not None:
                negative = self.hard_negatives[
                    rows[0], self.generator.integers(self.hard_negatives.shape[1])
                ]
                if (other := int(self._class_of[negative])) not in chosen:
                    rows = self._rows_of(other)
                    chosen[other] = np.append(negative, rows[rows != negative])[: len(rows)]
                    n_rows += len(rows)
        return np.concatenate(list(chosen.values()))[: self.batch_size]

    def __len__(self) -> int:
        return -(-len(self._class_of) // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        return (self.draw().tolist() for _ in range(len(self)))
