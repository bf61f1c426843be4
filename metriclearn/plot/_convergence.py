"""This display plots the progress of a fit."""

from itertools import groupby
from typing import Any, Self

import numpy as np
from matplotlib.ticker import MaxNLocator

from metriclearn.plot._display import Display
from metriclearn.plot._models import steps_to_learner


class ConvergenceDisplay(Display):
    """This display plots the objective and duality gap, or a network's loss and validation score.

    Parameters
    ----------
    history : list of dict
        A learner's ``history_``.
    tol : float, optional
        The tolerance, which is drawn as a line across the duality gap.

    Attributes
    ----------
    figure_ : matplotlib Figure
        The figure that holds the plot.
    ax_ : matplotlib Axes or ndarray of Axes
        One axes for each quantity that was recorded.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from metriclearn import LMNN, plot
    >>> X, y = load_wine(return_X_y=True)
    >>> display = plot.ConvergenceDisplay.from_estimator(LMNN().fit(X, y))
    >>> [axes.get_ylabel() for axes in display.ax_]
    ['objective', 'duality gap']
    """

    def __init__(self, history: list[dict[str, float]], tol: float | None = None) -> None:
        self.history, self.tol = history, tol

    @classmethod
    def from_estimator(cls, model: Any, *, ax: Any = None) -> Self:
        """Plot the history of a fitted iterative learner.

        Parameters
        ----------
        model : estimator
            A fitted learner, or a Pipeline, search or ``PairClassifier`` that holds one.
        ax : Axes or array-like of Axes, optional
            One axes for each quantity that was recorded. By default a new figure is made.

        Returns
        -------
        ConvergenceDisplay
            The display, already drawn.
        """
        learner = steps_to_learner(model)[-1]
        learner = getattr(learner, "learner_", learner)  # an adapter of metriclearn.compat
        if not hasattr(learner, "history_"):
            raise ValueError(f"{type(learner).__name__} has a closed form, and so no history.")
        return cls(learner.history_, getattr(learner, "tol", None)).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw the display.

        Parameters
        ----------
        ax : Axes or array-like of Axes, optional
            One axes for each quantity that was recorded. By default a new figure is made.

        Returns
        -------
        self
            The display, with its ``figure_`` and ``ax_``.
        """
        step = "epoch" if "epoch" in self.history[0] else "iteration"
        names = ("objective", "duality_gap", "loss", "validation_score")
        shown = [name for name in names if np.isfinite(self.history[-1].get(name, np.nan))]
        axes = self._use_axes(ax, (1, len(shown)), (4.4 * len(shown), 3.3))
        passes = [list(part) for _, part in groupby(self.history, lambda entry: entry.get("pass"))]
        for panel, name in zip(axes, shown, strict=True):
            for number, part in enumerate(passes, start=1):
                points = ([entry[key] for entry in part] for key in (step, name))
                panel.plot(*points, marker=".", label=f"pass {number}")
            panel.set(xlabel=step, ylabel=name.replace("_", " "))
            panel.xaxis.set_major_locator(MaxNLocator(integer=True))
            if name == "duality_gap" and self.tol:
                panel.axhline(self.tol, color="grey", linestyle="--", label="tol")
                panel.set_yscale("log")
        if len(axes[-1].lines) > 1:
            axes[-1].legend()
        return self
