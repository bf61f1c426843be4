"""Error rates of "same or different", and the thresholds that give them."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import roc_curve

from metriclearn._typing import Array
from metriclearn._validation import check_complete, check_number, check_pair_labels


class OperatingPoints(NamedTuple):
    """The points of a ROC curve, from accepting no pair to accepting all. Ties stay together."""

    false_accepts: Array
    true_accepts: Array
    thresholds: Array  # midway between the last accepted distance and the next

    @classmethod
    def of(cls, same: ArrayLike, distances: ArrayLike) -> Self:
        values = np.asarray(check_complete(distances, "distances"), dtype=np.float64)
        if values.ndim != 1 or not np.isfinite(values).all():
            raise ValueError("distances must hold one finite number for each pair.")
        is_same = check_pair_labels(same, len(values))
        if is_same.all() or not is_same.any():
            raise ValueError(f"There is no {'dissimilar' if is_same.any() else 'similar'} pair.")
        false_accepts, true_accepts, scores = roc_curve(is_same, -values, drop_intermediate=False)
        return cls(false_accepts, true_accepts, thresholds_around(-scores[1:]))

    def most_accurate(self, share_same: float) -> float:
        accuracy = share_same * self.true_accepts - (1 - share_same) * self.false_accepts
        return self._best(accuracy)

    def best_f_beta(self, share_same: float, beta: float) -> float:
        hits, false = share_same * self.true_accepts, (1 - share_same) * self.false_accepts
        return self._best(hits / np.maximum(beta**2 * share_same + hits + false, 1e-300))

    def equal_errors(self) -> float:
        return self._best(-np.abs(self.false_accepts + self.true_accepts - 1))

    def loosest_within(self, false_accept_rate: float) -> int:
        return int(
            np.searchsorted(self.false_accepts, false_accept_rate * (1 + 1e-12), "right") - 1
        )

    def strictest_reaching(self, true_accept_rate: float) -> int:
        return int(np.searchsorted(self.true_accepts, true_accept_rate * (1 - 1e-12)))

    def _best(self, merits: Array) -> float:
        return float(self.thresholds[merits.argmax()])


def thresholds_around(rising: Array) -> Array:
    """Return thresholds below, between and above distinct values."""
    middles = np.minimum((rising[:-1] + rising[1:]) / 2, np.nextafter(rising[1:], -np.inf))
    # Rounding in another batch must not carry an end point across its threshold.
    below, above = rising[[0, -1]] + 1e-5 * np.abs(rising[[0, -1]]) * [-1, 1]
    return np.r_[np.nextafter(below, -np.inf), middles, np.nextafter(above, np.inf)]


def equal_error_rate(same: ArrayLike, distances: ArrayLike) -> float:
    """Compute the rate at which false accepts equal false rejects, by interpolating the ROC curve.

    Parameters
    ----------
    same : array-like of shape (n_pairs,)
        Booleans, 0 and 1, or -1 and +1.
    distances : array-like of shape (n_pairs,)
        Lower means more alike, so negate a similarity.

    Returns
    -------
    float
        The equal error rate, from 0 to 1.

    Examples
    --------
    >>> from metriclearn.metrics import equal_error_rate
    >>> equal_error_rate([1, 0, 1, 0], [0.1, 0.2, 0.3, 0.4])
    0.5
    """
    points = OperatingPoints.of(same, distances)
    return float(np.interp(1, points.false_accepts + points.true_accepts, points.false_accepts))


def true_accept_rate(
    same: ArrayLike, distances: ArrayLike, false_accept_rate: float = 0.01
) -> float:
    """Compute the largest share of similar pairs that is accepted within a false-accept rate.

    Parameters
    ----------
    same : array-like of shape (n_pairs,)
        Booleans, 0 and 1, or -1 and +1.
    distances : array-like of shape (n_pairs,)
        Lower means more alike, so negate a similarity.
    false_accept_rate : float, default=0.01
        The share of the dissimilar pairs that may be accepted.

    Returns
    -------
    float
        The true-accept rate, from 0 to 1.

    Examples
    --------
    >>> from metriclearn.metrics import true_accept_rate
    >>> true_accept_rate([1, 0, 1, 0], [0.1, 0.2, 0.3, 0.4], false_accept_rate=0)
    0.5
    """
    check_number("false_accept_rate", false_accept_rate, high=1, allow_low=True)
    points = OperatingPoints.of(same, distances)
    return float(points.true_accepts[points.loosest_within(false_accept_rate)])
