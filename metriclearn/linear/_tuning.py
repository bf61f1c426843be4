"""What the learners that tune themselves share: folds, a held-out loss and the search."""

import warnings
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import check_cv

from metriclearn._linalg import column_moments, take_rows
from metriclearn._progress import progress_bar
from metriclearn._schema import declared_fields
from metriclearn._threads import Workers
from metriclearn._typing import Array, Samples
from metriclearn._validation import check_indices, make_generator
from metriclearn.base import IterativeLearner
from metriclearn.constraints import ClassRanges, group_by_class
from metriclearn.distances import search_neighbors

# Each neighbour's vote counts this much less than that of the next nearer one.
N_VOTERS, VOTE_DECAY = 12, 0.8
# A candidate must beat the one that it replaces by this many standard errors.
CAUTION = 0.5

Parameters = dict[str, Any]
Split = tuple[Array, Array]


def as_candidates(name: str, given: Any, check: Callable[[str, Any], None]) -> list[Any]:
    """Return the distinct values of a parameter that may be one value or several."""
    is_several = np.ndim(given) > 0
    values = [
        v.item() if isinstance(v, np.generic) else v for v in (given if is_several else [given])
    ]
    if not values:
        raise ValueError(f"{name} must hold at least one value.")
    for value in values:
        check(f"Each value of {name}", value)
    return list(dict.fromkeys(values))


def nearest_to(usual: float, values: list[Any]) -> Any:
    """Return the value whose ratio to the usual one is least. None is the farthest."""
    return min(values, key=lambda value: abs(np.log(value / usual)) if value else np.inf)


def split_items(
    cv: Any, strata: ClassRanges, given: tuple[Any, Any, Any], random_state: Any
) -> list[Split]:
    """Return each fold's training and held-out items, as sorted positions in ``strata.order``.

    A splitter is called with ``given``, which are X, y and the groups in their own order.
    """
    n_items = len(strata.order)
    if isinstance(cv, Integral):
        if cv < 2:
            raise ValueError(f"cv must be at least 2, or a splitter, not {cv!r}.")
        if given[2] is not None:
            raise ValueError("groups needs a splitter that uses them, such as cv=GroupKFold(3).")
        # Dealing the items out in turn stratifies classes of any size.
        turns = np.arange(n_items)
        if random_state is not None:
            keys = make_generator(random_state).random(n_items)
            turns = np.lexsort((keys, strata.of_each_row()[:, 0]))
        folds = turns % int(cv)
        return [(np.flatnonzero(folds != f), np.flatnonzero(folds == f)) for f in np.unique(folds)]
    positions = np.argsort(strata.order)

    def placed(items: Any) -> Array:
        items = np.flatnonzero(items) if np.asarray(items).dtype == bool else items
        return np.sort(positions[check_indices("cv", np.reshape(items, (-1, 1)), 1, n_items)[:, 0]])

    splits = check_cv(cv, given[1], classifier=True).split(*given)
    return [(placed(fitted), placed(held)) for fitted, held in splits]


class Fold(NamedTuple):
    """Training rows in the order of their classes, and the rows held out from them."""

    X: Samples
    labels: Array
    X_held: Samples
    labels_held: Array
    held: Array

    @property
    def classes(self) -> ClassRanges:
        return group_by_class(self.labels)

    def losses(self, components: Array, workers: Workers) -> Array:
        """Return a smooth stand-in for each held-out row's error under k-NN with a small k.

        A count of errors moves in steps, and on a few hundred rows would mostly rank noise.
        """
        weights = VOTE_DECAY ** np.arange(min(N_VOTERS, len(self.labels)))
        references, queries = self.X @ components.T, self.X_held @ components.T
        skipped = np.zeros((len(queries), 2), np.intp)
        nearest = search_neighbors(references, queries, len(weights), skipped, workers)[1]
        against = (self.labels[nearest] != self.labels_held[:, None]) @ weights / weights.sum()
        return against**2 * (3 - 2 * against)


def class_folds(X: Samples, classes: ClassRanges, splits: list[Split]) -> list[Fold]:
    """Make the folds of rows that are in ``classes.order``, but none that has nothing to learn."""
    labels, folds = classes.of_each_row()[:, 0], []
    for fitted, held in splits:
        fold = Fold(take_rows(X, fitted), labels[fitted], take_rows(X, held), labels[held], held)
        if 1 < len(np.unique(fold.labels)) < len(fitted) and column_moments(fold.X)[1].any():
            folds.append(fold)
    return folds


class TunedLearner(IterativeLearner):
    """A learner that chooses another's parameters by cross-validation, and fits it on all rows."""

    _stored: tuple[str, ...] = ("best_params_", "cv_results_")

    def _search(
        self,
        losses_of: Callable[[Parameters], Array],
        held: list[Array],
        usual: Parameters,
        stages: list[list[Parameters]],
    ) -> Parameters:
        """Go through stages of changes to the parameters, and keep the best change of each.

        A close contest goes to the values so far, or to the first change if the stage lacks them.
        ``held`` numbers each fold's held-out items, and ``losses_of`` gives their losses in turn.
        """
        tried: dict[tuple[Any, ...], Array] = {}
        best = usual
        if not held:
            warnings.warn(
                f"{type(self).__name__} can learn from no fold, so it takes {usual}. A fold needs "
                "two rows that are alike, and two that are not.",
                stacklevel=3,
            )
        else:
            # An item that several folds hold out is still one observation.
            items = np.unique(np.concatenate(held), return_inverse=True)[1]
            with progress_bar(f"{type(self).__name__} candidates", self.verbose) as show:

                def losses(parameters: Parameters) -> Array:
                    if (key := tuple(parameters.values())) not in tried:
                        tried[key] = np.bincount(items, losses_of(parameters)) / np.bincount(items)
                        show(len(tried), f"{parameters}: {tried[key].mean():.4f}")
                    return tried[key]

                for changes in stages:
                    candidates = [best | change for change in changes]
                    best = self._best_of(
                        candidates, best if best in candidates else candidates[0], losses
                    )
        self.cv_results_: dict[str, Any] = {
            **{name: [key[place] for key in tried] for place, name in enumerate(usual)},
            "mean_loss": np.array([each.mean() for each in tried.values()]),
            "standard_error": np.array([_standard_error(each) for each in tried.values()]),
        }
        self.best_params_ = best
        return best

    @staticmethod
    def _best_of(
        candidates: list[Parameters], holder: Parameters, losses: Callable[[Parameters], Array]
    ) -> Parameters:
        rises = np.array([losses(candidate) for candidate in candidates]) - losses(holder)
        bounds = [rise.mean() + CAUTION * _standard_error(rise) for rise in rises]
        return candidates[int(np.argmin(bounds))] if min(bounds) < 0 else holder

    def _learner(self, kind: type, **chosen: Any) -> Any:
        """Return the learner to tune, with the parameters that this one passes on."""
        own = self.get_params(deep=False)
        shared = {name: own[name] for name in kind().get_params() if name in own}
        return kind(**shared | chosen)

    def _adopt(self, fitted: IterativeLearner) -> None:
        names = set(declared_fields(IterativeLearner)) - {"feature_names_in_"}
        for name in names:
            setattr(self, name, getattr(fitted, name))


def _standard_error(values: Array) -> float:
    return float(values.std() / np.sqrt(len(values)))
