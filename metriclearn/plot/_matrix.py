"""This display plots the learned matrix and its spectrum."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from matplotlib.ticker import MaxNLocator

from metriclearn._linalg import dense
from metriclearn._models import embed
from metriclearn._typing import Array, SamplesLike
from metriclearn.plot._display import Display
from metriclearn.plot._models import steps_to_learner

# Among more features than this, evenly spaced ones are named.
MOST_NAMES = 150
INCHES_PER_NAME = 0.125
INCHES_PER_LETTER = 0.07


def names_after(steps: list[Any]) -> Any:
    """Return the names of the columns that these steps put out, or None if they have none."""
    names = getattr(steps[0], "feature_names_in_", None) if steps else None
    if names is None or not all(hasattr(step, "get_feature_names_out") for step in steps):
        return None
    for step in steps:
        names = step.get_feature_names_out(names)
    return names


class MatrixDisplay(Display):
    """This display plots a Mahalanobis matrix as a heat map, beside its eigenvalues.

    Parameters
    ----------
    matrix : ndarray of shape (n_features, n_features)
        The matrix.
    feature_names : sequence of str, optional
        The names of its rows and columns.

    Attributes
    ----------
    figure_ : matplotlib Figure
        The figure that holds the plot.
    ax_ : ndarray of two matplotlib Axes
        The axes of the heat map and of the spectrum.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import RCA, plot
    >>> X, y = load_wine(return_X_y=True)
    >>> plot.MatrixDisplay.from_estimator(RCA().fit(X, y), X).matrix.shape
    (13, 13)
    """

    def __init__(self, matrix: Array, feature_names: Sequence[str] | None = None) -> None:
        self.matrix, self.feature_names = matrix, feature_names

    @classmethod
    def from_estimator(
        cls,
        model: Any,
        X: SamplesLike | None = None,
        *,
        feature_names: Sequence[str] | None = None,
        ax: Any = None,
    ) -> Self:
        """Plot the matrix of a fitted linear learner.

        Parameters
        ----------
        model : estimator
            A fitted learner, or a Pipeline, search or ``PairClassifier`` that holds one.
        X : array-like of shape (n_samples, n_features), optional
            Samples. If given, the matrix is shown for features of unit variance, so that their
            units do not hide which of them count.
        feature_names : sequence of str, optional
            The names of the learner's features. They default to those seen in the fit.
        ax : array-like of two Axes, optional
            The axes of the heat map and of the spectrum. By default a new figure is made.

        Returns
        -------
        MatrixDisplay
            The display, already drawn.
        """
        *earlier, learner = steps_to_learner(model)
        if not hasattr(learner, "get_mahalanobis_matrix"):
            raise ValueError(f"{type(learner).__name__} is not linear, so it has no matrix.")
        matrix, names = learner.get_mahalanobis_matrix(), feature_names
        if names is None:
            names = getattr(learner, "feature_names_in_", names_after(earlier))
        if X is not None:
            for step in earlier:
                X = step.transform(X)
            deviations = embed(None, dense(X)).std(axis=0)
            matrix = matrix * np.outer(deviations, deviations)
        return cls(matrix, names).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : array-like of two Axes, optional
            The axes of the heat map and of the spectrum. By default a new figure is made.

        Returns
        -------
        self
            The display, with its ``figure_`` and ``ax_``.
        """
        names, size = self.feature_names, len(self.matrix)
        if names is not None and len(names) != size:
            raise ValueError(f"The matrix has {size} features, but there are {len(names)} names.")
        ticks = range(0, 0 if names is None else size, -(-size // MOST_NAMES))
        labels = [] if names is None else [str(name) for name in list(names)[:: ticks.step]]
        side = max(3.5, INCHES_PER_NAME * len(labels))
        margin = 1 + INCHES_PER_LETTER * max(map(len, labels), default=0)
        figure_size = side + margin + 5.5, side + margin
        heat, spectrum = self._use_axes(ax, (1, 2), figure_size, width_ratios=(side + 1, 4))
        limit = np.abs(self.matrix).max()
        self.figure_.colorbar(heat.imshow(self.matrix, cmap="RdBu_r", vmin=-limit, vmax=limit))
        heat.set_title("Learned matrix")
        if labels:
            if ax is not None:
                side = heat.get_window_extent().height / self.figure_.dpi
            style = {"fontsize": min(8, 60 * side / len(labels)), "parse_math": False}
            heat.set_xticks(ticks, labels, rotation=90, **style)
            heat.set_yticks(ticks, labels, **style)
        values = np.linalg.eigvalsh(self.matrix)[::-1]
        values = values[values > 1e-12 * values[0]]
        spectrum.semilogy(np.arange(1, len(values) + 1), values, marker="o", markersize=4)
        spectrum.set(title=f"Spectrum: rank {len(values)} of {size}", xlabel="eigenvalue number")
        spectrum.xaxis.set_major_locator(MaxNLocator(integer=True))
        return self
