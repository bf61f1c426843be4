"""The course of a fit."""

from itertools import groupby
from typing import Any, Self

import numpy as np
from matplotlib.ticker import MaxNLocator
from sklearn.utils.validation import check_is_fitted

from metriclearn.plot._display import Display
from metriclearn.verification._models import steps_of


class ConvergenceDisplay(Display):
    """The objective and the duality gap, or a network's loss and validation score.

    Parameters
    ----------
    history : list of dict
        A learner's ``history_``.
    tol : float, optional
        Drawn across the gap.
    """

    def __init__(self, history: list[dict[str, float]], tol: float | None = None) -> None:
        self.history, self.tol = history, tol

    @classmethod
    def from_estimator(cls, model: Any, *, ax: Any = None) -> Self:
        """Plot a fitted learner, on one axes for each quantity that it recorded."""
        check_is_fitted(learner := steps_of(model)[-1])
        if not hasattr(learner, "history_"):
            raise ValueError(f"{type(learner).__name__} has a closed form, and so no history.")
        return cls(learner.history_, getattr(learner, "tol", None)).plot(ax)

    def plot(self, ax: Any = None) -> Self:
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
