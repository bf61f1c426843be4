"""The classifier that labels a pair of samples as same or different."""

import warnings
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from metriclearn._models import (
    check_model,
    dissimilarities,
    drop_abstentions,
    embed_usable,
    has_two_domains,
    is_frozen,
    warn_of_unusable,
)
from metriclearn._samples import copies_among, count, take
from metriclearn._typing import Array
from metriclearn._validation import (
    check_number,
    check_option,
    check_pair_labels,
    read_labels,
    unchanged_on_error,
)
from metriclearn.base import estimator_parameters
from metriclearn.constraints import SmallClassWarning, linked_groups
from metriclearn.metrics import OperatingPoints, pair_threshold
from metriclearn.verification._pairs import (
    looks_like_classes,
    number_samples,
    sides_of,
    split_pairs,
    stacked,
)

RULES = ("accuracy", "f_beta", "equal_error", "false_accept")


def _learn(model: Any, samples: Any, pairs: Array, same: Array) -> None:
    """Fit by the pairs if the learner can, and else by the groups that similar pairs link."""
    groups = linked_groups(pairs[same], pairs.max() + 1)
    if isinstance(model, Pipeline):
        for _, step in model.steps[:-1]:
            if step not in (None, "passthrough"):
                samples, is_kept = drop_abstentions(step, step.fit_transform(samples, groups))
                if is_kept is not None:
                    warn_of_unusable(is_kept, "training samples")
                    is_whole = is_kept[pairs].all(axis=1)
                    pairs, same = (is_kept.cumsum() - 1)[pairs[is_whole]], same[is_whole]
                    groups = groups[is_kept]
        _learn(model[-1], samples, pairs, same)
    elif isinstance(model, FrozenEstimator):
        return
    elif hasattr(model, "fit_pairs"):
        model.fit_pairs(samples, pairs, same)
    elif getattr(model, "_learns_from_classes", True):
        with warnings.catch_warnings(action="ignore", category=SmallClassWarning):
            model.fit(samples, groups)
    else:
        raise ValueError(
            f"{type(model).__name__} cannot learn from pairs. Fit it, and pass FrozenEstimator(it)."
        )


def _people_in(first: Any, second: Any, same: Array, identities: Any) -> tuple[Array, bool]:
    """Number who is in each pair, and say whether those are people and not large classes."""
    if identities is None:
        pairs, _ = number_samples(first, second)
        groups = linked_groups(pairs[same], pairs.max() + 1)
        return groups[pairs], not looks_like_classes(groups, pairs[same])
    if np.shape(identities) != (len(same), 2):
        raise ValueError(f"identities must have shape {len(same), 2}: {np.shape(identities)}.")
    return read_labels(np.asanyarray(identities, object).ravel())[1].reshape(-1, 2), True


def _fit_sigmoid(distances: Array, same: Array, share_same: float) -> tuple[float, float]:
    """Fit Platt's sigmoid, with each kind of pair weighted back to its share of all pairs."""
    centre, spread = distances.mean(), distances.std() or 1.0
    weights = np.where(same, share_same / same.mean(), (1 - share_same) / (1 - same.mean()))
    model = LogisticRegression(C=30).fit(((distances - centre) / spread)[:, None], same, weights)
    slope = float(model.coef_.item() / spread)
    return slope, float(model.intercept_.item() - slope * centre)


@estimator_parameters
class PairClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that says whether two samples are of the same class or person.

    It trains a learner on most pairs, and sets the threshold and the probabilities on the others.
    See :doc:`/verification` for a guide.

    Parameters
    ----------
    learner : estimator or None
        Any learner, or a Pipeline that ends in one. ``FrozenEstimator(model)`` is not trained
        again, and all pairs then calibrate it, as they do a ``FaceEncoder``. With None, the pairs
        hold embeddings.
    threshold : {"accuracy", "f_beta", "equal_error", "false_accept"} or float, default="accuracy"
        Maximise the accuracy or F-beta, balance the two error rates, accept all that
        ``false_accept_rate`` allows, or use the given distance.
    beta : float, default=1.0
        The weight of recall against precision, for ``threshold="f_beta"``.
    false_accept_rate : float, default=0.01
        The share of dissimilar pairs that ``threshold="false_accept"`` may accept. Where the pairs
        are of people, the threshold allows for how few they are, and warns if they are too few.
    validation_fraction : float, default=0.3
        The share that is held out from training.
    random_state : int, RandomState or Generator, default=0
        Seeds that split.

    Attributes
    ----------
    learner_ : estimator
        The fitted copy of ``learner``.
    threshold_ : float
        Pairs are the same up to this distance. For a learner with a "logistic" or "chi2" head,
        the negated log-odds stand in for the distance.
    classes_ : ndarray of shape (2,)
        The labels of different and same.

    References
    ----------
    Platt (1999). Probabilistic outputs for support vector machines and comparisons to regularized
    likelihood methods. Advances in Large Margin Classifiers.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import MMC, PairClassifier
    >>> from metriclearn.constraints import pairs_from_labels
    >>> X, y = load_wine(return_X_y=True)
    >>> pairs, same = pairs_from_labels(y, 300, random_state=0)
    >>> PairClassifier(MMC()).fit(X[pairs], same).predict(X[[[0, 1], [0, 177]]])
    array([ True, False])
    """

    learner: Any
    _: KW_ONLY
    threshold: str | float = "accuracy"
    beta: float = 1.0
    false_accept_rate: float = 0.01
    validation_fraction: float = 0.3
    random_state: Any = 0

    _stored = ("classes_", "learner_", "threshold_", "_sigmoid")

    def _check_parameters(self) -> None:
        check_model("learner", self.learner)
        if isinstance(self.threshold, str):
            check_option("threshold", self.threshold, RULES)
        else:
            check_number("threshold", self.threshold, low=-np.inf)
        check_number("beta", self.beta)
        check_number("false_accept_rate", self.false_accept_rate, high=1)
        check_number("validation_fraction", self.validation_fraction, high=1)

    def _train(self, first: Any, second: Any, same: Array, people: Array, by_people: bool) -> Array:
        """Fit the learner on some of the pairs, and return the positions of the others."""
        pairs, rows = number_samples(first, second)
        is_crossed = has_two_domains(self.learner_)
        samples = rows if is_crossed else take(stacked(first, second), rows)
        fitted, held = split_pairs(
            copies_among(samples)[pairs],
            people if by_people else None,
            same,
            self.validation_fraction,
            self.random_state,
        )
        if is_crossed:
            matched = fitted[same[fitted]]
            self.learner_.fit(take(first, matched), take(second, matched), people[matched, 0])
        else:
            used, pairs = np.unique(pairs[fitted], return_inverse=True)
            _learn(self.learner_, take(samples, used), pairs.reshape(-1, 2), same[fitted])
        return held

    def _choose_threshold(
        self, distances: Array, same: Array, share_same: float, people: Array | None
    ) -> float:
        points = OperatingPoints.of(same, distances)
        match self.threshold:
            case "accuracy":
                return points.most_accurate(share_same)
            case "f_beta":
                return points.best_f_beta(share_same, self.beta)
            case "equal_error":
                return points.equal_errors()
            case "false_accept" if people is not None:
                return pair_threshold(distances[~same], people[~same], self.false_accept_rate)
            case "false_accept":
                warnings.warn(
                    f"A false-accept rate of {self.false_accept_rate:g} cannot be measured on "
                    f"{np.count_nonzero(~same):,} dissimilar pairs of a few large groups. It is "
                    "met on those pairs, but not assured for new people. If the groups are "
                    "people, pass identities.",
                    stacklevel=3,
                )
                return float(points.thresholds[points.loosest_within(self.false_accept_rate)])
        return float(self.threshold)

    def fit(self, pairs: Any, y: ArrayLike, identities: ArrayLike | None = None) -> Self:
        """Train the learner, and calibrate it on pairs that it has not seen.

        Parameters
        ----------
        pairs : array-like of shape (m, 2, ...)
            Pairs of rows, images, strings or whatever else the learner takes. Frames and sparse
            matrices come as ``(left, right)``, with a row for each pair in both, or as one frame
            from ``pd.concat([left, right], axis=1, keys=["left", "right"])``.
        y : array-like of shape (m,)
            Booleans, 0 and 1, or -1 and +1. True and 1 mean the same.
        identities : array-like of shape (m, 2), optional
            Who is in each pair, so that whole people are held out and counted. By default,
            samples that similar pairs link count as one person.

        Returns
        -------
        self
            The fitted classifier.
        """
        with unchanged_on_error(self):
            self._check_parameters()
            first, second = sides_of(pairs)
            same = check_pair_labels(y, count(first), "y")
            if same.all() or not same.any():
                raise ValueError(f"y marks no {'dissimilar' if same.any() else 'similar'} pair.")
            self.classes_, self.learner_ = np.unique(np.asarray(y)), clone(self.learner, safe=False)
            people, by_people = np.empty((len(same), 0)), False
            if self.threshold == "false_accept" or not is_frozen(self.learner_):
                people, by_people = _people_in(first, second, same, identities)
            share_same = float(same.mean())
            if not is_frozen(self.learner_):
                held = self._train(first, second, same, people, by_people)
                first, second, same, people = (
                    take(part, held) for part in (first, second, same, people)
                )
            distances = self._measure(first, second)
            warn_of_unusable(is_usable := np.isfinite(distances), "calibration pairs")
            distances, same, people = distances[is_usable], same[is_usable], people[is_usable]
            self.threshold_ = self._choose_threshold(
                distances, same, share_same, people if by_people else None
            )
            self._sigmoid = _fit_sigmoid(distances, same, share_same)
        return self

    def _measure(self, first: Any, second: Any) -> Array:
        left, has_left = embed_usable(self.learner_, first)
        right, has_right = embed_usable(self.learner_, second, second_domain=True)
        distances = np.full(count(first), np.inf)
        if (has_both := has_left & has_right).any():
            left, right = left[has_both[has_left]], right[has_both[has_right]]
            distances[has_both] = dissimilarities(self.learner_, left, right)
        return distances

    def pair_distances(self, pairs: Any) -> Array:
        """Compute the distance of each pair, which ``threshold_`` is compared with.

        Parameters
        ----------
        pairs : array-like of shape (m, 2, ...)
            Pairs of samples, as for ``fit``.

        Returns
        -------
        ndarray of shape (m,)
            The distances, or the negated log-odds of a learner with a trained head. A pair is
            infinitely far apart if a sample has no embedding, such as a photo with no face.
        """
        check_is_fitted(self, "threshold_")
        return self._measure(*sides_of(pairs))

    def decision_function(self, pairs: Any) -> Array:
        """Compute ``threshold_`` minus the distance of each pair.

        Parameters
        ----------
        pairs : array-like of shape (m, 2, ...)
            Pairs of samples, as for ``fit``.

        Returns
        -------
        ndarray of shape (m,)
            Zero or more for a pair that is predicted to be the same.
        """
        distances = self.pair_distances(pairs)
        return self.threshold_ - distances

    def predict(self, pairs: Any) -> Array:
        """Label each pair as same or different, by the threshold.

        Parameters
        ----------
        pairs : array-like of shape (m, 2, ...)
            Pairs of samples, as for ``fit``.

        Returns
        -------
        ndarray of shape (m,)
            Labels from ``classes_``.
        """
        is_same = self.decision_function(pairs) >= 0
        return self.classes_[is_same.astype(np.intp)]

    def predict_proba(self, pairs: Any) -> Array:
        """Estimate the probability that each pair is different, and that it is the same.

        They assume that similar pairs are as common as in ``fit``, and ignore the threshold.

        Parameters
        ----------
        pairs : array-like of shape (m, 2, ...)
            Pairs of samples, as for ``fit``.

        Returns
        -------
        ndarray of shape (m, 2)
            The columns follow ``classes_``.
        """
        distances = self.pair_distances(pairs)
        is_usable, log_odds = np.isfinite(distances), np.full(len(distances), -np.inf)
        log_odds[is_usable] = self._sigmoid[0] * distances[is_usable] + self._sigmoid[1]
        return expit(np.column_stack([-log_odds, log_odds]))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags
