"""This display plots how much each column counts in a model."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike

from metriclearn._validation import check_count
from metriclearn.plot._display import Display
from metriclearn.plot._matrix import names_after
from metriclearn.plot._models import steps_to_learner
from metriclearn.tables import TableEncoder


class ImportanceDisplay(Display):
    """This display plots the most important columns as bars, largest first.

    Parameters
    ----------
    importances : array-like of shape (n_columns,)
        Each column's share of the total importance.
    feature_names : sequence of str, optional
        The names of the columns. They default to "x0", "x1" and so on.
    max_features : int, default=20
        The most columns to show. The others share one last bar.

    Attributes
    ----------
    figure_ : matplotlib Figure
        The figure that holds the plot.
    ax_ : matplotlib Axes
        The axes of the bars.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import RCA, plot
    >>> X, y = load_wine(return_X_y=True, as_frame=True)
    >>> len(plot.ImportanceDisplay.from_estimator(RCA().fit(X, y)).ax_.patches)
    13
    """

    def __init__(
        self,
        importances: ArrayLike,
        feature_names: Sequence[str] | None = None,
        max_features: int = 20,
    ) -> None:
        self.importances, self.feature_names = np.asarray(importances), feature_names
        self.max_features = max_features

    @classmethod
    def from_estimator(
        cls,
        model: Any,
        *,
        feature_names: Sequence[str] | None = None,
        max_features: int = 20,
        ax: Any = None,
    ) -> Self:
        """Plot the ``feature_importances_`` of a fitted model.

        Parameters
        ----------
        model : estimator
            A ``MetricClassifier``, a ``MetricRegressor``, a linear learner, or a Pipeline or search
            that holds one. After a ``TableEncoder``, the features of each column are added up.
        feature_names : sequence of str, optional
            The names of the columns. They default to those seen in the fit.
        max_features : int, default=20
            The most columns to show. The others share one last bar.
        ax : Axes, optional
            The axes to draw on. By default a new figure is made.

        Returns
        -------
        ImportanceDisplay
            The display, already drawn.
        """
        *earlier, learner = steps_to_learner(model)
        if not hasattr(learner, "feature_importances_"):
            raise ValueError(f"{type(learner).__name__} has no feature_importances_ to plot.")
        importances = learner.feature_importances_
        if earlier and isinstance(encoder := earlier[-1], TableEncoder):
            importances = np.bincount(encoder.source_columns_, importances, encoder.n_features_in_)
            names = list(encoder.kinds_)
        else:
            names = getattr(learner, "feature_names_in_", names_after(earlier))
        shown = names if feature_names is None else feature_names
        return cls(importances, shown, max_features).plot(ax)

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
        check_count("max_features", self.max_features)
        size, given = len(self.importances), self.feature_names
        names = [f"x{column}" for column in range(size)] if given is None else list(given)
        if len(names) != size:
            raise ValueError(f"There are {size} importances, but {len(names)} names.")
        shown, rest = np.split(np.argsort(-self.importances, kind="stable"), [self.max_features])
        labels, lengths = [str(names[column]) for column in shown], list(self.importances[shown])
        if len(rest):
            labels.append(f"{len(rest)} more")
            lengths.append(self.importances[rest].sum())
        (bars,) = self._use_axes(ax, (1, 1), (6.5, 1 + 0.25 * len(labels)))
        bars.barh(range(len(labels)), lengths, color=["C0"] * len(shown) + ["grey"])
        bars.set_yticks(range(len(labels)), labels, parse_math=False)
        bars.set(xlabel="share of the total importance", ylim=(len(labels) - 0.4, -0.6))
        bars.xaxis.set_major_formatter(PercentFormatter(1))
        return self
