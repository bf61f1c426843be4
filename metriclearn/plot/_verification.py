"""Same and different distances."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._validation import check_pair_labels
from metriclearn.plot._display import Display
from metriclearn.verification._models import steps_of
from metriclearn.verification.pair_classifier import PairClassifier


class VerificationDisplay(Display):
    """Histograms of the two kinds of pair, with the threshold and its error rates.

    Parameters
    ----------
    same, distances : array-like of shape (n_pairs,)
    threshold : float, optional
    quantity : str, default="distance"
    """

    def __init__(
        self,
        same: ArrayLike,
        distances: ArrayLike,
        threshold: float | None = None,
        quantity: str = "distance",
    ) -> None:
        self.same, self.distances = same, distances
        self.threshold, self.quantity = threshold, quantity

    @classmethod
    def from_estimator(
        cls, classifier: PairClassifier, pairs: Any, y: ArrayLike, *, ax: Any = None
    ) -> Self:
        """Plot a fitted ``PairClassifier`` on pairs of shape (m, 2, ...)."""
        distances = classifier.pair_distances(pairs)
        has_head = hasattr(steps_of(classifier.learner_)[-1], "score_embeddings")
        quantity = "negated log-odds" if has_head else "distance"
        return cls(y, distances, classifier.threshold_, quantity).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        distances = np.asarray(self.distances)
        same = check_pair_labels(self.same, len(distances))
        (panel,) = self._use_axes(ax, (1, 1), (5.5, 3.5))
        bins = np.histogram_bin_edges(distances, 40)
        for label, kind, is_same in (("same", same, True), ("different", ~same, False)):
            if self.threshold is not None and kind.any():
                wrong = np.mean((distances[kind] <= self.threshold) != is_same)
                label += f" ({wrong:.1%} {'rejected' if is_same else 'accepted'})"
            panel.hist(distances[kind], bins, alpha=0.6, label=label)
        if self.threshold is not None:
            panel.axvline(self.threshold, color="black", linestyle="--", label="threshold")
        panel.set(xlabel=self.quantity, ylabel="pairs")
        panel.margins(y=0.35)
        panel.legend(loc="upper right")
        return self
