"""This display plots the samples before and after learning."""

from numbers import Real
from typing import Any, Self

import numpy as np
from matplotlib import colormaps
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import is_regressor
from sklearn.decomposition import PCA
from sklearn.utils import check_array, check_consistent_length, column_or_1d

from metriclearn._linalg import dense
from metriclearn._models import embed
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import check_complete, check_flag_or_auto, read_labels, unwrap
from metriclearn.linear import MLKR
from metriclearn.plot._display import Display
from metriclearn.plot._models import fitted_steps, transformer_of

MOST_CLASSES_IN_LEGEND = 12


def _project_2d(rows: Any) -> Array:
    if min(rows.shape) > 2:
        return np.asarray(PCA(2, random_state=0).fit_transform(rows))
    return np.pad(dense(rows)[:, :2], [(0, 0), (0, max(0, 2 - rows.shape[1]))])


def _raw_rows(X: SamplesLike) -> Any:
    """Return finite numbers as flat rows, and None for other samples such as strings and files."""
    if sparse.issparse(X):
        return X.tocsr()
    is_listed = isinstance(X, list | tuple) and len({np.shape(sample) for sample in X}) == 1
    values = np.asarray(X) if hasattr(X, "shape") or is_listed else np.empty(0, object)
    if (
        values.dtype == object
        and values.size
        and all(isinstance(cell, Real | np.bool_) for cell in values.flat)
    ):
        values = values.astype(float)  # a frame that mixes booleans and numbers gives objects
    is_numeric = values.dtype.kind in "biuf" and np.isfinite(values).all()
    return values.reshape(len(values), -1) if is_numeric else None


def _fits_numbers(step: Any) -> bool:
    return is_regressor(step) or isinstance(getattr(step, "learner_", step), MLKR)


class EmbeddingDisplay(Display):
    """This display plots two principal components of the samples, before and after learning.

    Parameters
    ----------
    before : ndarray of shape (n_samples, 2) or None
        The positions before learning, or None to leave that panel out.
    after : ndarray of shape (n_samples, 2)
        The positions after learning.
    y : array-like of shape (n_samples,)
        The class or numeric target of each sample, which sets its colour.
    continuous : bool or "auto", default="auto"
        Whether y is a quantity, shown with a colour bar. "auto" means that some value of y has a
        fractional part.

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

    def __init__(
        self, before: Array | None, after: Array, y: ArrayLike, *, continuous: bool | str = "auto"
    ) -> None:
        self.before, self.after, self.y, self.continuous = before, after, y, continuous

    @classmethod
    def from_estimator(
        cls,
        model: Any,
        X: SamplesLike,
        y: ArrayLike,
        *,
        continuous: bool | str = "auto",
        ax: Any = None,
    ) -> Self:
        """Plot samples under a fitted model.

        Samples that are not all numbers, such as strings and files, have no "before" panel.

        Parameters
        ----------
        model : estimator
            A fitted learner, or a Pipeline, search or ``PairClassifier`` that holds one.
        X : samples
            The samples, in a form that the model transforms.
        y : array-like of shape (n_samples,)
            The class or numeric target of each sample, which sets its colour.
        continuous : bool or "auto", default="auto"
            Whether y is a quantity, shown with a colour bar. "auto" means that y holds numbers, and
            that some have a fractional part or the model is made for regression.
        ax : Axes or array-like of Axes, optional
            Two axes, or one where there is no "before". By default a new figure is made.

        Returns
        -------
        EmbeddingDisplay
            The display, already drawn.
        """
        after, rows = _project_2d(embed(transformer_of(model), X)), _raw_rows(unwrap(X))
        is_regression = any(map(_fits_numbers, fitted_steps(model)))
        if continuous == "auto" and is_regression and np.asarray(unwrap(y)).dtype.kind in "iuf":
            continuous = True
        before = None if rows is None else _project_2d(rows)
        return cls(before, after, y, continuous=continuous).plot(ax)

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
        target = self._numeric_target()
        if target is None:
            classes, codes = read_labels(self.y, len(self.after))
            palette = colormaps["tab10" if len(classes) <= 10 else "tab20"]
        colours = palette(codes % palette.N) if target is None else target
        projections = {"Before learning": self.before, "After learning": self.after}
        shown = {title: points for title, points in projections.items() if points is not None}
        axes = self._use_axes(ax, (1, len(shown)), (4 * len(shown) + 0.8, 3.6))
        for panel, (title, points) in zip(axes, shown.items(), strict=True):
            dots = panel.scatter(*points.T, c=colours, s=14, alpha=0.8, linewidths=0)
            panel.set(title=title, xticks=[], yticks=[], xlabel="component 1", ylabel="component 2")
        if target is not None:
            self.figure_.colorbar(dots, ax=axes[-1], label="target")
        elif len(classes) <= MOST_CLASSES_IN_LEGEND:
            keys = [axes[-1].scatter([], [], color=palette(code)) for code in range(len(classes))]
            place = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
            # Matplotlib would hide a name that starts with "_", and typeset one with two "$".
            legend = axes[-1].legend(keys, [""] * len(keys), **place)
            for text, name in zip(legend.texts, classes, strict=True):
                text.set(text=str(name), parse_math=False)
        return self

    def _numeric_target(self) -> Array | None:
        """Return y as numbers if it is a quantity, and None if it holds classes."""
        check_flag_or_auto("continuous", self.continuous)
        values = np.asarray(check_complete(self.y, "y"))
        is_fractional = values.dtype.kind == "f" and (values != values.round()).any()
        if not (is_fractional if self.continuous == "auto" else self.continuous):
            return None
        check_consistent_length(values, self.after)
        return column_or_1d(check_array(values, dtype=float, ensure_2d=False, input_name="y"))
