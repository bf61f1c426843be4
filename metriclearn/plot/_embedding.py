"""This display plots the samples before and after learning."""

from typing import Any, Self

import numpy as np
from matplotlib import colormaps
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.decomposition import PCA

from metriclearn._linalg import dense
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import read_labels
from metriclearn.plot._display import Display
from metriclearn.verification._models import embed

MOST_CLASSES_IN_LEGEND = 12


def _project_2d(rows: Any) -> Array:
    if min(rows.shape) > 2:
        return np.asarray(PCA(2, random_state=0).fit_transform(rows))
    return np.pad(dense(rows)[:, :2], [(0, 0), (0, max(0, 2 - rows.shape[1]))])


def _raw_rows(X: SamplesLike) -> Any:
    """Return numeric samples as flat rows, and None for others such as strings and files."""
    if sparse.issparse(X):
        return X.tocsr()
    is_listed = isinstance(X, list | tuple) and len({np.shape(sample) for sample in X}) == 1
    values = np.asarray(X) if hasattr(X, "shape") or is_listed else np.empty(0, object)
    return values.reshape(len(values), -1) if values.dtype.kind in "biuf" else None


class EmbeddingDisplay(Display):
    """This display plots two principal components of the samples, before and after learning.

    Parameters
    ----------
    before : ndarray of shape (n_samples, 2) or None
        The positions before learning, or None to leave that panel out.
    after : ndarray of shape (n_samples, 2)
        The positions after learning.
    y : array-like of shape (n_samples,)
        The class of each sample, which sets its colour.

    Attributes
    ----------
    figure_ : matplotlib Figure
        The figure that holds the plot.
    ax_ : matplotlib Axes or ndarray of Axes
        The axes of each panel.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import RCA, plot
    >>> X, y = load_wine(return_X_y=True)
    >>> plot.EmbeddingDisplay.from_estimator(RCA().fit(X, y), X, y).after.shape
    (178, 2)
    """

    def __init__(self, before: Array | None, after: Array, y: ArrayLike) -> None:
        self.before, self.after, self.y = before, after, y

    @classmethod
    def from_estimator(cls, model: Any, X: SamplesLike, y: ArrayLike, *, ax: Any = None) -> Self:
        """Plot samples under a fitted model.

        Samples that are not numbers, such as strings and files, have no "before" panel.

        Parameters
        ----------
        model : estimator
            A fitted learner, or a Pipeline that ends in one.
        X : samples
            The samples, in a form that the model transforms.
        y : array-like of shape (n_samples,)
            The class of each sample, which sets its colour.
        ax : Axes or array-like of Axes, optional
            Two axes, or one where there is no "before". By default a new figure is made.

        Returns
        -------
        EmbeddingDisplay
            The display, already drawn.
        """
        after, rows = _project_2d(embed(model, X)), _raw_rows(X)
        return cls(None if rows is None else _project_2d(rows), after, y).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : Axes or array-like of Axes, optional
            Two axes, or one where there is no "before". By default a new figure is made.

        Returns
        -------
        self
            The display, with its ``figure_`` and ``ax_``.
        """
        classes, codes = read_labels(self.y, len(self.after))
        projections = {"Before learning": self.before, "After learning": self.after}
        shown = {title: points for title, points in projections.items() if points is not None}
        axes = self._use_axes(ax, (1, len(shown)), (4 * len(shown) + 0.8, 3.6))
        palette = colormaps["tab10" if len(classes) <= 10 else "tab20"]
        colours = palette(codes % palette.N)
        for panel, (title, points) in zip(axes, shown.items(), strict=True):
            panel.scatter(*points.T, c=colours, s=14, alpha=0.8, linewidths=0)
            panel.set(title=title, xticks=[], yticks=[], xlabel="component 1", ylabel="component 2")
        if len(classes) <= MOST_CLASSES_IN_LEGEND:
            for code, name in enumerate(classes):
                axes[-1].scatter([], [], color=palette(code), label=str(name))
            axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        return self
