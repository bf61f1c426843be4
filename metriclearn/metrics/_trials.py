"""These scores count the successes in listed or random trials."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from metriclearn._typing import Array
from metriclearn._validation import (
    check_complete,
    check_count,
    check_indices,
    encode_labels,
    make_generator,
)
from metriclearn.constraints import group_by_class
from metriclearn.distances import pair_lengths


def triplet_accuracy(embeddings: ArrayLike, triplets: ArrayLike) -> float:
    """Compute the share of triplets whose anchor is strictly nearer the positive than the negative.

    Parameters
    ----------
    embeddings : array-like of shape (n_samples, n_components)
        The embeddings of the samples.
    triplets : array-like of int, of shape (m, 3)
        The row indices of the anchor, the positive and the negative.

    Returns
    -------
    float
        The score, from 0 to 1. Higher is better.

    Examples
    --------
    >>> from metriclearn.metrics import triplet_accuracy
    >>> triplet_accuracy([[0], [1], [5]], [[0, 1, 2], [0, 2, 1]])
    0.5
    """
    points = check_array(check_complete(embeddings, "embeddings"), dtype=np.float64)
    listed = check_indices("triplets", triplets, 3, len(points))
    to_positive, to_negative = (pair_lengths(points, listed[:, [0, side]]) for side in (1, 2))
    return float(np.mean(to_positive < to_negative))


def one_shot_accuracy(
    embeddings: ArrayLike,
    y: ArrayLike,
    n_way: int = 5,
    *,
    n_trials: int = 2000,
    random_state: Any = 0,
) -> float:
    """Compute the share of trials in which a query is nearest to the one example of its class.

    A trial draws ``n_way`` classes and one example of each, and another row of the first class as
    the query. A tie among t examples counts as 1 / t.

    Parameters
    ----------
    embeddings : array-like of shape (n_samples, n_components)
        The embeddings of the samples.
    y : array-like of shape (n_samples,)
        The class of each row.
    n_way : int, default=5
        The number of classes in each trial.
    n_trials : int, default=2000
        The number of random trials.
    random_state : int, RandomState or Generator, default=0
        The seed of the random draws.

    Returns
    -------
    float
        The score, from 0 to 1. Higher is better.

    Examples
    --------
    >>> from metriclearn.metrics import one_shot_accuracy
    >>> one_shot_accuracy([[0], [1], [8], [9]], ["a", "a", "b", "b"], n_way=2, n_trials=20)
    1.0
    """
    check_count("n_way", n_way)
    check_count("n_trials", n_trials)
    points = check_array(check_complete(embeddings, "embeddings"), dtype=np.float64)
    generator = make_generator(random_state)
    classes = group_by_class(encode_labels(y, len(points))[1])
    sizes, total = classes.sizes, 0.0
    if not 2 <= n_way <= len(sizes) or sizes.max() < 2:
        raise ValueError(
            f"n_way must be from 2 to the {len(sizes)} classes of y, and some class needs two rows."
        )
    for own in generator.choice(np.flatnonzero(sizes > 1), n_trials):
        others = generator.choice(len(sizes) - 1, n_way - 1, replace=False)
        others += others >= own
        places = generator.choice(sizes[own], 2, replace=False), generator.integers(sizes[others])
        drawn: Array = classes.bounds[np.r_[own, own, others]] + np.concatenate(places)
        query, *examples = points[classes.order[drawn]]
        distances = np.linalg.norm(examples - query, axis=1)
        total += (distances[0] == distances.min()) / np.count_nonzero(distances == distances.min())
    return float(total / n_trials)
