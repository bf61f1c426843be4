"""Learning a metric on folds, and choosing how to predict by the rows that each fold held out.

A held-out row is predicted from the rows of all other units, under a metric that has not seen it.
Its error is about that of a new row, and can choose the model, calibrate it and size its intervals.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from metriclearn._linalg import principal_axes
from metriclearn._threads import Workers, row_blocks
from metriclearn._typing import Array
from metriclearn.kernel_machine import (
    Kernel,
    KernelMachine,
    MetricTrainer,
    Targets,
    average,
    average_kernel,
    fit_exactly,
    fit_in_blocks,
    spread,
)
from metriclearn.linear import RFM
from metriclearn.tables._neighbor_vote import CANDIDATES, NeighborVote, nearest_other_rows
from metriclearn.tables._softmax import SoftmaxCalibration
from metriclearn.validation import clearly_best, make_folds

# A full matrix is tried up to this many features.
MOST_FULL_FEATURES = 2048
# A learner that needs classes gets a numeric target in this many bins.
N_TARGET_BINS = 8
# A second candidate that wins by luck costs little, so half a standard error is lead enough.
RISK = 0.31
# A single fold must hold out this many groups. With fewer, four folds share a sample of each group.
LEAST_HELD_GROUPS = 50
MOST_VOTERS = 1000
NO_ROWS = np.empty(0, np.intp)


class Fold(NamedTuple):
    """A metric and its kernel, and the rows that the metric has not seen."""

    embed: Callable[[Array], Array]
    kernel: Kernel
    held: Array


class Trial(NamedTuple):
    """A rule's scores for the held-out rows, and the rule itself if it came out of finding them."""

    scores: Array
    predictor: KernelMachine | NeighborVote | None


class Selection(NamedTuple):
    """The learner, its embeddings and the rule, and the ``scores`` of the rows ``held`` out."""

    learner: Any
    points: Array
    predictor: KernelMachine | NeighborVote
    kernel: Kernel
    folds: list[Fold]
    held: Array
    scores: Array
    errors: dict[str, float]


def embed_rows(learner: Any, rows: Array) -> Array:
    """Apply a fitted learner a block at a time, and keep the result in float32."""
    blocks = row_blocks(len(rows), 8192)
    first = np.asarray(learner.transform(rows[blocks[0]]))
    points = np.empty((len(rows), first.shape[1]), np.float32)
    points[blocks[0]] = first
    for block in blocks[1:]:
        points[block] = np.asarray(learner.transform(rows[block]))
    return points


def _single_target(learner: Any, targets: Targets) -> Array:
    """Express the targets as the y that a learner of one output takes."""
    values, n_classes = targets.values, targets.n_classes
    if n_classes is not None:
        codes = np.nonzero(values)[1].reshape(len(values), -1)
        return np.unique(codes, axis=0, return_inverse=True)[1].ravel()
    leading = values @ principal_axes(values.T @ values)[1][:, 0]
    if not getattr(learner, "_learns_from_classes", True):
        return leading.astype(np.float64)
    n_bins = int(np.clip(len(values) // 10, 2, N_TARGET_BINS))
    edges = np.quantile(leading, np.arange(1, n_bins) / n_bins)
    return np.searchsorted(edges, leading, "left" if edges[0] < leading.max() else "right")


def _strata(targets: Targets) -> Array:
    """Return the classes, or the first of the numbers."""
    return targets.values[:, 0] if targets.n_classes is None else _single_target(None, targets)


class Selector:
    """Chooses a metric and a rule for encoded rows."""

    def __init__(
        self,
        rows: Array,
        targets: Targets,
        settings: Any,
        generator: np.random.Generator,
        workers: Workers,
    ) -> None:
        self._rows, self._targets, self._settings = rows, targets, settings
        self._generator, self._workers = generator, workers
        self._rules = ["kernel", "knn"] if settings.rule == "auto" else [settings.rule]
        self._is_large = len(rows) > settings.max_exact_rows
        n_folds = settings.n_folds
        if self._is_large:
            n_folds = max(n_folds, -(-len(rows) // settings.max_exact_rows))
        folds = make_folds(targets.units(), n_folds, generator, _strata(targets))
        self._held_out = [fold.held for fold in folds[: 1 if self._is_large else None]]
        self._held = np.concatenate(self._held_out)
        self._errors: dict[str, float] = {}

    def _seen(self, held: Array) -> Array:
        seen = np.setdiff1d(np.arange(len(self._rows)), held)
        return seen if len(seen) > 1 else np.arange(len(self._rows))

    def _try(self, rule: str, folds: Sequence[Fold], rows: Array, targets: Targets) -> Trial:
        if rule == "knn":
            units, k = targets.units(), CANDIDATES[-1]
            found = [
                nearest_other_rows(fold.embed(rows), units, fold.held, k, self._workers)
                for fold in folds
            ]
            squares, indices = map(np.vstack, zip(*found, strict=True))
            held = np.concatenate([fold.held for fold in folds])
            vote, scores = NeighborVote.choose(targets, held, (squares, indices))
            return Trial(scores, vote)
        if len(rows) > self._settings.max_exact_rows:
            (fold,) = folds
            machine, scores = fit_in_blocks(
                fold.embed(rows), targets, fold.kernel, fold.held, self._generator, self._workers
            )
            return Trial(scores, machine)

        def predict_held(fold: Fold) -> Array:
            return fit_exactly(fold.embed(rows), targets, fold.kernel, fold.held)[1]

        return Trial(np.vstack(self._workers.map(predict_held, folds)), None)

    def _best(self, scores: dict[str, Array], held: Array) -> str:
        """Return the first name, unless the second is clearly better."""
        truth, losses = self._targets.take(held), []
        for name, predicted in scores.items():
            if truth.n_classes is not None:
                predicted = SoftmaxCalibration.learn(predicted, truth)(predicted)
            losses.append(((predicted - truth.values) ** 2).sum(axis=1))
            self._errors[name] = float(np.sqrt(np.average(losses[-1], weights=truth.weights)))
        best = clearly_best(losses, units=truth.units(), weights=truth.weights, risk=RISK)
        return list(scores)[best]

    def with_rfm(self) -> Selection:
        """Train diagonal and full metrics on each fold, and average those of the better kind."""
        rows, targets, rule = self._rows, self._targets, self._rules[0]
        generators = self._generator.spawn(len(self._held_out))
        trainers = [
            MetricTrainer(rows, targets, generator, self._settings.n_steps, self._seen(held))
            for generator, held in zip(generators, self._held_out, strict=True)
        ]
        metrics = {"diagonal": self._workers.map(MetricTrainer.diagonal, trainers)}
        if 1 < rows.shape[1] <= MOST_FULL_FEATURES:
            starts = list(zip(trainers, metrics["diagonal"], strict=True))
            metrics["full"] = self._workers.map(lambda pair: pair[0].full(pair[1]), starts)

        sample, held_out = np.arange(len(rows)), self._held_out
        if self._is_large:  # the kinds are compared on a sample
            size = self._settings.max_exact_rows
            asked = self._generator.permutation(self._held)[: max(2, size // 2)]
            others = self._generator.permutation(self._seen(self._held))[: size - len(asked)]
            sample, held_out = np.r_[asked, others], [np.arange(len(asked))]
        folds = {
            kind: [Fold(m.embed, m.kernel, held) for m, held in zip(each, held_out, strict=True)]
            for kind, each in metrics.items()
        }
        compared = rows[sample], targets.take(sample)
        trials = {kind: self._try(rule, each, *compared) for kind, each in folds.items()}
        scores = {kind: trial.scores for kind, trial in trials.items()}
        kind = self._best(scores, sample[np.concatenate(held_out)])

        metric = average(metrics[kind])
        learner = RFM(
            diagonal=kind == "diagonal", prior="isotropic", n_steps=self._settings.n_steps
        )
        learner._adopt(rows, targets, metric, trainers[0].n_steps)
        known = {} if self._is_large else {rule: trials[kind]}
        return self._finish(learner, embed_rows(learner, rows), metric.kernel, folds[kind], known)

    def with_learner(self, template: Any) -> Selection:
        """Fit a given learner on each fold, and its kernel on the rows that it has not seen."""
        y = _single_target(template, self._targets)
        if isinstance(template, RFM):
            is_numeric = self._targets.n_classes is None
            template = clone(template).set_params(
                target_type="numbers" if is_numeric else "classes"
            )
            y = self._targets.values if is_numeric else y
        folds, kernels = [], []
        for held in self._held_out:
            seen = self._seen(held)
            learner = clone(template).fit(self._rows[seen], y[seen])
            points = embed_rows(learner, self._rows)
            unseen = held if len(held) > 1 else self._held
            centred = points[unseen] - points[unseen].mean(axis=0)
            trainer = MetricTrainer(
                centred, self._targets.take(unseen), self._generator, self._settings.n_steps
            )
            kernel = trainer.kernel()
            folds.append(Fold(partial(embed_rows, learner), kernel, held))
            kernels.append(replace(kernel, bandwidth=kernel.bandwidth / spread(points)))
        if not self._is_large:
            learner = clone(template).fit(self._rows, y)
            points = embed_rows(learner, self._rows)
        # A learner's scale may depend on its number of rows.
        kernel = average_kernel(kernels)
        kernel = replace(kernel, bandwidth=kernel.bandwidth * spread(points))
        return self._finish(learner, points, kernel, folds, {})

    def _finish(
        self,
        learner: Any,
        points: Array,
        kernel: Kernel,
        folds: list[Fold],
        known: dict[str, Trial],
    ) -> Selection:
        """Choose the rule, and fit it to the learner's embeddings."""
        # In a large table, the final metric is that of the only fold.
        tried = [Fold(lambda _: points, kernel, self._held)] if self._is_large else folds
        trials = {
            rule: known.get(rule) or self._try(rule, tried, self._rows, self._targets)
            for rule in self._rules
        }
        rule = self._best({rule: trial.scores for rule, trial in trials.items()}, self._held)
        scores, predictor = trials[rule]
        predictor = predictor or fit_exactly(points, self._targets, kernel, NO_ROWS)[0]
        return Selection(
            learner, points, predictor, kernel, folds, self._held, scores, self._errors
        )


def _sample_of_each(units: Array, size: int, generator: np.random.Generator) -> Array:
    """Draw rows from every unit, about equally many from each."""
    order, sizes = np.lexsort((generator.random(len(units)), units)), np.bincount(units)
    turns = np.arange(len(units)) - (np.cumsum(sizes) - sizes).repeat(sizes)
    return np.sort(order[np.lexsort((generator.random(len(units)), turns))[:size]])


def select(
    rows: Array, targets: Targets, settings: Any, generator: np.random.Generator, workers: Workers
) -> Selection:
    """Choose a metric and a rule, and fit them to all the rows."""
    units, most_rows = targets.units(), settings.max_exact_rows
    n_units = units.max() + 1
    n_held = n_units / max(settings.n_folds, len(rows) / most_rows)
    if len(rows) <= most_rows or n_held >= LEAST_HELD_GROUPS or 2 * n_units > len(rows):
        selector = Selector(rows, targets, settings, generator, workers)
        is_auto = settings.learner == "auto"
        return selector.with_rfm() if is_auto else selector.with_learner(settings.learner)
    sample = _sample_of_each(units, most_rows, generator)
    chosen = select(rows[sample], targets.take(sample), settings, generator, workers)
    points, predictor = embed_rows(chosen.learner, rows), chosen.predictor
    if isinstance(predictor, NeighborVote):
        # The vote reaches as far as it did in the sample.
        k = min(predictor.n_neighbors * len(rows) // most_rows, MOST_VOTERS)
        predictor = NeighborVote(k, targets.values, targets.weights)
    else:
        predictor = fit_in_blocks(points, targets, chosen.kernel, NO_ROWS, generator, workers)[0]
    folds = [fold._replace(held=sample[fold.held]) for fold in chosen.folds]
    return chosen._replace(
        points=points, predictor=predictor, folds=folds, held=sample[chosen.held]
    )
