"""This display plots the distances of similar and dissimilar pairs."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._models import steps_of
from metriclearn._validation import check_pair_labels
from metriclearn.plot._display import Display
from metriclearn.verification import PairClassifier


class VerificationDisplay(Display):
    """This display plots histograms of similar and dissimilar pairs, with a threshold's errors.

    Parameters
    ----------
    same : array-like of shape (n_pairs,)
        Whether each pair is similar, as booleans, 0 and 1, or -1 and +1.
    distances : array-like of shape (n_pairs,)
        The distance within each pair.
    threshold : float, optional
        The largest distance that is accepted as similar.
    quantity : str, default="distance"
        The label of the horizontal axis.

    Attributes
    ----------
    figure_ : matplotlib Figure
        The figure that holds the plot.
    ax_ : matplotlib Axes
        The axes of the histograms.

    Examples
    --------
    >>> from metriclearn import plot
    >>> display = plot.VerificationDisplay([1, 1, 0, 0], [0.2, 0.6, 0.7, 0.9], threshold=0.5)
    >>> display.plot().ax_.get_legend().texts[0].get_text()
    'same (50.0% rejected)'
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
        """Plot the distances that a fitted ``PairClassifier`` gives to labelled pairs.

        Parameters
        ----------
        classifier : PairClassifier
            The fitted classifier.
        pairs : array-like of shape (n_pairs, 2, ...)
            The two samples of each pair.
        y : array-like of shape (n_pairs,)
            Whether each pair is similar, as booleans, 0 and 1, or -1 and +1.
        ax : Axes, optional
            The axes to draw on. By default a new figure is made.

        Returns
        -------
        VerificationDisplay
            The display, already drawn.
        """
        distances = classifier.pair_distances(pairs)
        has_head = any(hasattr(step, "score_embeddings") for step in steps_of(classifier.learner_))
        quantity = "negated log-odds" if has_head else "distance"
        return cls(y, distances, classifier.threshold_, quantity).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : Axes, optional
            The axes to draw on. By default a new figure is made.

        Returns
        -------
        self
            The display, with its ``figure_`` and ``ax_``.
        """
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
