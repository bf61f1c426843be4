"""Scores from listed or random trials."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from metriclearn._typing import Array
from metriclearn._validation import check_count, check_indices, encode_labels, make_generator
from metriclearn.constraints._classes import group_by_class
from metriclearn.distances._scatter import pair_lengths


def triplet_accuracy(encodings: ArrayLike, triplets: ArrayLike) -> float:
    """The share of triplets whose positive is strictly nearer to the anchor than the negative.

    Parameters
    ----------
    encodings : array-like of shape (n_samples, n_components)
    triplets : array-like of int, of shape (m, 3)
        Row indices: anchor, positive, negative.
    """
    points = check_array(encodings, dtype=np.float64)
    listed = check_indices("triplets", triplets, 3, len(points))
    return float(
        np.mean(pair_lengths(points, listed[:, :2]) < pair_lengths(points, listed[:, ::2]))
    )


def one_shot_accuracy(
    encodings: ArrayLike,
    y: ArrayLike,
    n_way: int = 5,
    *,
    n_trials: int = 2000,
    random_state: Any = 0,
) -> float:
    """The share of trials in which a query is nearest to the one example of its class.

    A trial draws ``n_way`` classes and one example of each, and another row of the first class as
    the query. A tie among t examples counts as 1 / t.

    Parameters
    ----------
    encodings : array-like of shape (n_samples, n_components)
    y : array-like of shape (n_samples,)
    n_way : int, default=5
    n_trials : int, default=2000
    random_state : int, RandomState or Generator, default=0
    """
    check_count("n_way", n_way)
    check_count("n_trials", n_trials)
    points, generator = check_array(encodings, dtype=np.float64), make_generator(random_state)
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
