"""These functions draw random pairs and triplets from class labels."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._typing import Array
from metriclearn._validation import check_count, encode_labels, make_generator
from metriclearn.constraints._classes import ClassRanges, group_by_class
from metriclearn.distances import starts_of

NO_TWO_ALIKE = "Every class has only one sample, so no two rows are known to be similar."


def default_count(n_rows: int) -> int:
    return int(np.clip(10 * n_rows, 20_000, 200_000))


def _draw(counts: Array, n_drawn: int, generator: np.random.Generator) -> tuple[Array, Array]:
    """Draw distinct (row, offset) with ``offset < counts[row]``, without listing them all."""
    starts = starts_of(counts)
    if n_drawn >= starts[-1]:
        drawn = np.arange(starts[-1])
    else:
        drawn = np.sort(generator.choice(starts[-1], n_drawn, replace=False, shuffle=False))
    rows = np.searchsorted(starts, drawn, side="right") - 1
    return rows, drawn - starts[rows]


def sample_pairs(
    classes: ClassRanges, n_pairs: int | None, generator: np.random.Generator
) -> tuple[Array, Array]:
    """Return similar and dissimilar pairs, as positions in ``classes.order``."""
    if classes.sizes.max() < 2:
        raise ValueError(NO_TWO_ALIKE)
    n_rows = len(classes.order)
    n_pairs = n_pairs or default_count(n_rows)
    class_end = classes.of_each_row()[:, 1]
    rows, offsets = _draw(class_end - np.arange(n_rows) - 1, n_pairs, generator)
    similar = np.column_stack([rows, rows + 1 + offsets])
    return similar, sample_dissimilar(classes, n_pairs, generator)


def sample_dissimilar(
    classes: ClassRanges, n_pairs: int | None, generator: np.random.Generator
) -> Array:
    """Return pairs from different classes, as positions in ``classes.order``."""
    n_rows, class_end = len(classes.order), classes.of_each_row()[:, 1]
    rows, offsets = _draw(n_rows - class_end, n_pairs or default_count(n_rows), generator)
    return np.column_stack([rows, class_end[rows] + offsets])


def sample_negatives(classes: ClassRanges, anchors: Array, generator: np.random.Generator) -> Array:
    """Draw a row of another class for each anchor, as positions in ``classes.order``."""
    start, end = classes.of_each_row()[anchors].T
    drawn = generator.integers(len(classes.order) - (end - start))
    return drawn + (end - start) * (drawn >= start)


def pairs_from_labels(
    y: ArrayLike, n_pairs: int | None = None, *, random_state: Any = None
) -> tuple[Array, Array]:
    """Draw distinct similar and dissimilar pairs, uniformly.

    Parameters
    ----------
    y : array-like of shape (n_samples,)
        The class of each row.
    n_pairs : int, optional
        The number of pairs of each kind. Where fewer exist, all are returned. It defaults to ten
        per row, but at least 20,000 and at most 200,000.
    random_state : int, RandomState or Generator, optional
        The seed of the random draws.

    Returns
    -------
    pairs : ndarray of shape (m, 2)
        Row indices, with the similar pairs first. Each kind is shuffled, so that the folds of a
        cross-validation all hold every class.
    same : ndarray of bool, of shape (m,)
        Whether the two rows of each pair are of one class.

    Examples
    --------
    >>> from metriclearn.constraints import pairs_from_labels
    >>> pairs, same = pairs_from_labels(["a", "b", "a"])
    >>> pairs[same].tolist(), sorted(pairs[~same].tolist())
    ([[0, 2]], [[0, 1], [2, 1]])
    """
    check_count("n_pairs", n_pairs, allow_none=True)
    classes = group_by_class(encode_labels(y)[1])
    generator = make_generator(random_state)
    similar, dissimilar = map(generator.permutation, sample_pairs(classes, n_pairs, generator))
    pairs = classes.order[np.vstack([similar, dissimilar])]
    return pairs, np.arange(len(pairs)) < len(similar)


def triplets_from_labels(
    y: ArrayLike, n_triplets: int | None = None, *, random_state: Any = None
) -> Array:
    """Draw distinct triplets of an anchor, a row of its class and a row of another, uniformly.

    Parameters
    ----------
    y : array-like of shape (n_samples,)
        The class of each row.
    n_triplets : int, optional
        The number of triplets. Where fewer exist, all are returned. It defaults to ten per row, but
        at least 20,000 and at most 200,000.
    random_state : int, RandomState or Generator, optional
        The seed of the random draws.

    Returns
    -------
    ndarray of shape (m, 3)
        The row indices of the anchor, the positive and the negative. The triplets are shuffled.

    Examples
    --------
    >>> from metriclearn.constraints import triplets_from_labels
    >>> sorted(triplets_from_labels(["a", "b", "a"]).tolist())
    [[0, 2, 1], [2, 0, 1]]
    """
    check_count("n_triplets", n_triplets, allow_none=True)
    classes = group_by_class(encode_labels(y)[1])
    if classes.sizes.max() < 2:
        raise ValueError(NO_TWO_ALIKE)
    n_rows = len(classes.order)
    start, end = classes.of_each_row().T
    size = end - start
    counts = (size - 1) * (n_rows - size)
    if counts.sum(dtype=np.float64) >= 2.0**63:
        raise ValueError(f"{n_rows:,} rows have too many triplets to number. Pass fewer rows.")
    generator = make_generator(random_state)
    anchors, offsets = _draw(counts, n_triplets or default_count(n_rows), generator)
    negatives, positives = np.divmod(offsets, size[anchors] - 1)
    positives += start[anchors]
    positives += positives >= anchors
    negatives += size[anchors] * (negatives >= start[anchors])
    return generator.permutation(classes.order[np.column_stack([anchors, positives, negatives])])
