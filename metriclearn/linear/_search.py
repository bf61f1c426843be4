"""The search that the learners which tune themselves share."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from metriclearn._progress import progress_bar
from metriclearn._schema import declared_fields
from metriclearn._typing import Array, SamplesLike
from metriclearn._validation import encode_labels, make_generator, unchanged_on_error
from metriclearn.base import IterativeLearner
from metriclearn.constraints import SmallClassWarning
from metriclearn.distances import nearest_neighbors
from metriclearn.linear._fit_context import ranking_tolerance
from metriclearn.validation import Split, clearly_best, find_units, splits_from, standard_error

# More voters would favour the values that suit k-NN with a larger k.
N_VOTERS = 3
# The accepted chance, for each parameter, of leaving a value for one that is no better.
RISK = 0.05
# A ranking of neighbours settles long before the bound that would certify it.
MOST_FOLD_ITERATIONS = 12

Parameters = dict[str, Any]
# The values to try for each parameter, with the usual one first.
Grid = dict[str, list[Any]]


def candidates(name: str, given: Any, usual: Any, check: Callable[[str, Any], None]) -> list[Any]:
    """Return the distinct values of a parameter, starting with the nearest to the usual one."""
    values = np.array(given, dtype=object).ravel().tolist()
    if not values:
        raise ValueError(f"{name} must hold at least one value.")
    for value in values:
        check(f"Each value of {name}", value)

    def remoteness(value: Any) -> float:
        return -1 if value == "auto" else abs(np.log(value / usual)) if value else np.inf

    return sorted(dict.fromkeys(values), key=remoteness)


class Task(NamedTuple):
    """How to fit a learner to some of the items, and to find its loss on each held-out one."""

    fit: Callable[[Any, Any], Any]
    losses: Callable[[Any, Split], Array]
    splits: list[Split]
    units: Array
    weights: Array


class _Race:
    """The held-out losses of candidates, each computed on as many folds as it stays in the race."""

    def __init__(self, task: Task, learner: Callable[..., Any], show: Callable[..., None]) -> None:
        self._task, self._learner, self._show = task, learner, show
        self.splits: list[Split] = []
        self.tried: dict[tuple[Any, ...], list[Array]] = {}

    def _run(self, parameters: Parameters, split: Split) -> None:
        with warnings.catch_warnings(action="ignore"):  # the fit on all rows gives what matters
            fitted = self._task.fit(self._learner(**parameters), split.training)
        losses = self._task.losses(fitted, split)
        self.tried.setdefault(tuple(parameters.values()), []).append(losses)
        self._show(len(self.tried), f"{parameters}: {losses.mean():.4f}")

    def start(self, usual: Parameters) -> None:
        for split in self._task.splits:
            try:
                self._run(usual, split)
            except ValueError:  # the learner took all the data, so this fold alone is too small
                continue
            self.splits.append(split)

    def pooled(self, folds: list[Array]) -> tuple[Array, dict[str, Array]]:
        """Return one loss for each item that the first folds hold out, and how those count."""
        held = np.concatenate([split.held for split in self.splits[: len(folds)]])
        items, places = np.unique(held, return_inverse=True)
        losses = np.bincount(places, np.concatenate(folds)) / np.bincount(places)
        return losses, {"units": self._task.units[items], "weights": self._task.weights[items]}

    def mean(self, folds: list[Array]) -> float:
        losses, counting = self.pooled(folds)
        return float(np.average(losses, weights=counting["weights"]))

    def winner(self, holder: Parameters, challengers: list[Parameters]) -> Parameters:
        """Run the challengers fold by fold, and drop each once it is behind the holder."""

        def folds(parameters: Parameters) -> list[Array]:
            return self.tried[tuple(parameters.values())]

        left = challengers
        for n_done, split in enumerate(self.splits, 1):
            for parameters in left:
                self._run(parameters, split)
            bar = self.mean(folds(holder)[:n_done])
            left = [parameters for parameters in left if self.mean(folds(parameters)) < bar]
        if not left:
            return holder
        losses, counting = zip(*(self.pooled(folds(each)) for each in [holder, *left]), strict=True)
        risk = RISK * len(left) / len(challengers)
        return [holder, *left][clearly_best(losses, risk=risk, **counting[0])]


class TunedLearner(IterativeLearner):
    """A learner that chooses another's parameters by cross-validation, and fits it on all rows."""

    _stored: tuple[str, ...] = ("best_params_", "cv_results_")
    _plain: type

    cv: Any
    n_jobs: int | None
    random_state: Any

    def _grid(self) -> Grid:
        raise NotImplementedError

    def _generator(self) -> np.random.Generator:
        return make_generator(0 if self.random_state is None else self.random_state)

    def _learner(self, **chosen: Any) -> Any:
        own, plain = self.get_params(deep=False), self._plain()
        shared = {
            name: own[name] for name in plain.get_params() if name in own.keys() - self._grid()
        }
        return plain.set_params(**shared | chosen)

    def fit(self, X: SamplesLike, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Choose the parameters, and learn from all rows with them.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The class of each row.
        groups : array-like of shape (n_samples,), optional
            The group of each row, such as its patient. A group is held out as a whole.

        Returns
        -------
        self
            The fitted learner.
        """
        with unchanged_on_error(self):
            grid, rows = self._grid(), self._validate_numbers(X, ensure_min_samples=2)
            labels, units = encode_labels(y, rows.shape[0])[1], find_units(rows, groups)

            def losses(learner: Any, split: Split) -> Array:
                """Return the error of 3-NN, softened so that one wrong neighbour counts too."""
                points, k = learner._embed(rows), min(N_VOTERS, len(split.training))
                sides = points[split.training], points[split.held]
                nearest = nearest_neighbors(*sides, k, n_jobs=self.n_jobs)[1]
                against = (labels[split.training][nearest] != labels[split.held, None]).mean(axis=1)
                return against**2 * (3 - 2 * against)

            task = Task(
                lambda learner, used: learner.fit(rows[used], labels[used]),
                losses,
                splits_from(self.cv, units, self._generator(), X, labels, groups),
                units,
                np.ones(len(labels)),
            )
            self._tune(task, grid)
        return self

    def _tune(self, task: Task, grid: Grid) -> None:
        """Fit the usual values, and again if another value of some parameter is clearly better."""
        best = usual = {name: values[0] for name, values in grid.items()}
        fitted = task.fit(self._learner(**usual), slice(None))
        # On a fold a metric only ranks neighbours, and all candidates draw the same pairs.
        rough = {"prior": fitted.prior_, "tol": ranking_tolerance(self.tol), "verbose": False}
        rough["max_iter"] = min(self.max_iter, MOST_FOLD_ITERATIONS)
        rough["random_state"] = int(self._generator().integers(2**31))
        with progress_bar(f"{type(self).__name__} candidates", self.verbose) as show:
            race = _Race(task, lambda **chosen: self._learner(**rough, **chosen), show)
            race.start(usual)
            for name, values in grid.items() if race.splits else ():
                best = race.winner(best, [best | {name: value} for value in values[1:]])
        if not race.splits:
            warnings.warn(
                f"{type(self).__name__} can learn from no fold, so it takes {usual}. A fold needs "
                "two rows that are alike, and two that are not.",
                stacklevel=3,
            )
        if best != usual:
            with warnings.catch_warnings(action="ignore", category=SmallClassWarning):
                fitted = task.fit(self._learner(**best), slice(None))
        pooled = map(race.pooled, race.tried.values())
        self.cv_results_: dict[str, Any] = {
            **{name: [key[place] for key in race.tried] for place, name in enumerate(grid)},
            "n_folds": np.array([len(folds) for folds in race.tried.values()]),
            "mean_loss": np.array([race.mean(folds) for folds in race.tried.values()]),
            "standard_error": np.array([standard_error(each, **how) for each, how in pooled]),
        }
        self.best_params_ = best
        for name in declared_fields(IterativeLearner).keys() & vars(fitted):
            setattr(self, name, getattr(fitted, name))
        for name in (name.rstrip("?") for name in self._stored):
            setattr(self, name, getattr(fitted, name if hasattr(fitted, name) else name[:-1]))
