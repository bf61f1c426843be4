"""This module chooses on held-out queries how far an adapter moves from the raw embedding."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from metriclearn._typing import Array
from metriclearn.distances import highest_scores, inner_products, query_blocks
from metriclearn.metrics import ranks_of_matches, scores_by_query
from metriclearn.retrieval._corpus import Corpus
from metriclearn.retrieval._lexical import LexicalIndex
from metriclearn.retrieval._maps import Maps, Shifts, project, unit_rows
from metriclearn.retrieval._training import Trainer, sample_rows
from metriclearn.validation import Split, assured_gain, find_units, hold_out, make_folds

N_FOLDS = 5
# Folds are added until this many queries are held out.
ENOUGH_HELD_OUT = 1000
DEPTH = 10
# In a larger corpus, candidates are compared on this many random documents and the hard negatives.
MOST_COMPARED = 10_000
HARD_NEGATIVES = 10
# Training ends once this many steps have added less than LEAST_PROGRESS to the score.
PATIENCE, LEAST_PROGRESS = 40, 1e-3

# The raw embedding counts as much as this many queries, which gives the cautious alpha.
PRIOR_QUERIES = 64
# Learning is used only if it is assured to gain this much nDCG.
LEAST_GAIN = 0.003
# The accepted chances of wrongly preferring learning to none, a bold map to a cautious one, and a
# ranking to a random one.
LEARNING_RISK, BOLD_RISK, LUCK_RISK = 0.1, 0.025, 1e-4

SHIFTS = (0.0, 0.15, 0.4, 1.0)
LEXICAL_WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9, 1.0)


class Setting(NamedTuple):
    """A setting says how long to train, how much identity to blend in and how far to shift."""

    n_iter: int = 0
    alpha: float = math.inf
    shift: float = 0.0


def _query_folds(units: Array, generator: np.random.Generator) -> list[Split]:
    if len(units) > N_FOLDS * ENOUGH_HELD_OUT:
        return [hold_out(units, ENOUGH_HELD_OUT / len(units), generator)]
    return make_folds(units, N_FOLDS, generator)[
        : math.ceil(N_FOLDS * ENOUGH_HELD_OUT / len(units))
    ]


def _checkpoints(max_iter: int) -> Iterator[int]:
    steps = 0
    while steps < max_iter:
        yield steps
        steps = max(4, 2 * steps) if steps < 32 else steps * 3 // 2
    yield max_iter


def _ndcg(ranks: Array, matches: sparse.csr_array, depth: int = DEPTH) -> Array:
    return scores_by_query(ranks, matches, depth)[f"ndcg@{depth}"]


class Validation:
    """A validation scores candidates by the nDCG of queries that their training never saw."""

    def __init__(
        self,
        trainer: Trainer,
        queries: Array,
        documents: Array,
        originals: Array,
        matches: sparse.csr_array,
        generator: np.random.Generator,
    ) -> None:
        self._trainer, self._queries = trainer, queries
        self._whole = documents, originals, matches
        self._units = find_units(unit_rows(queries))
        if not self._units.any():  # all point the same way
            self._units = np.arange(len(queries))
        self._folds = _query_folds(self._units, generator)
        self._held = np.concatenate([fold.held for fold in self._folds])
        self._pool = self._whole
        if len(documents) > 2 * MOST_COMPARED:
            rows = self._pooled_rows(generator)
            self._pool = documents[rows], originals[rows], matches[:, rows]
        self._weights: list[Array] = []

    def _pooled_rows(self, generator: np.random.Generator) -> Array:
        (documents, _, matches), held = self._whole, self._held
        hard, _ = highest_scores(
            lambda block: inner_products(self._queries[held[block]], documents),
            *(len(held), len(documents), HARD_NEGATIVES),
        )
        drawn = sample_rows(len(documents), MOST_COMPARED, generator)
        return np.unique(np.concatenate([matches[held].indices, drawn, hard.ravel()]))

    def _searches(
        self, setting: Setting | None, whole: bool
    ) -> Iterator[tuple[Array, Array, Corpus, sparse.csr_array]]:
        """Yield each fold's held rows, mapped queries, corpus and matches. None is no learning."""
        documents, originals, matches = self._whole if whole else self._pool
        for (training, held), weights in zip(self._folds, self._weights, strict=True):
            maps, shifts = Maps(), Shifts.none()
            if setting is not None:
                maps = self._trainer.maps(weights, setting.alpha)
            if setting is not None and setting.shift:
                known = project(self._queries[training], maps.query)
                shifts = Shifts.toward_queries(known, matches[training], originals, setting.shift)
            corpus = Corpus(documents, maps.document, shifts)
            yield held, project(self._queries[held], maps.query), corpus, matches[held]

    def scores(self, setting: Setting | None, *, whole: bool = True, depth: int = DEPTH) -> Array:
        """Return each held-out query's nDCG, in the whole corpus or in the pool."""

        def of(queries: Array, corpus: Corpus, matches: sparse.csr_array) -> Array:
            ranks = ranks_of_matches(lambda block: corpus.scores(queries[block]), matches)
            return _ndcg(ranks, matches, depth)

        return np.concatenate([of(*search[1:]) for search in self._searches(setting, whole)])

    def _gain(self, scores: Array, reference: Array, **risk: Any) -> float:
        return assured_gain(scores - reference, units=self._units[self._held], **risk)

    def _best(self, candidates: Sequence[Array], reference: Array) -> int:
        return int(np.argmax([self._gain(scores, reference) for scores in candidates]))

    def _train(self, alpha: float, max_iter: int) -> int:
        """Train the folds side by side, keep their best weights and return that number of steps."""
        descents = [self._trainer.descend(fold.training) for fold in self._folds]
        best_score, best_steps, best_weights, done = -math.inf, 0, self._weights, -1
        for steps in _checkpoints(max_iter):
            self._weights = [next(islice(path, steps - done - 1, None)) for path in descents]
            # With no cut-off, the score sees progress even before matches reach the first page.
            depth, done = len(self._pool[0]), steps
            score = self.scores(Setting(steps, alpha), whole=False, depth=depth).mean()
            if score > best_score + LEAST_PROGRESS:
                best_score, best_steps, best_weights = score, steps, self._weights
            elif steps >= best_steps + PATIENCE:
                break
        self._weights = best_weights
        return best_steps

    def choose(self, alpha: float | None, shifts: Sequence[float], max_iter: int) -> Setting:
        """Choose the number of steps, then alpha unless it is given, and then the shift."""
        first = PRIOR_QUERIES / len(self._queries) if alpha is None else alpha
        setting = Setting(self._train(first, max_iter), first, shifts[0])
        pooled = cache(partial(self.scores, whole=False))

        def best_of(settings: list[Setting]) -> Setting:
            return settings[self._best(list(map(pooled, settings)), pooled(None))]

        if alpha is None:
            # A few queries cannot tell a bold map from a lucky one, so it needs clear evidence.
            alphas = [(1 + first) / share - 1 for share in (1, 0.75, 0.5, 0.25)] + [math.inf]
            setting = best_of([setting._replace(alpha=each) for each in alphas])
            bold = setting._replace(alpha=0.0)
            setting = (
                bold if self._gain(pooled(bold), pooled(setting), risk=BOLD_RISK) > 0 else setting
            )
        return best_of([setting._replace(shift=shift) for shift in shifts])

    def shows_gain(self, scores: Array, reference: Array) -> bool:
        """Say whether scores beat a reference, and are no lucky draw among random rankings."""
        documents, _, matches = self._whole
        matches = matches[self._held]
        discounts = 1 / np.log2(2 + np.arange(min(DEPTH, len(documents))))
        chance = _ndcg(np.ones(matches.nnz), matches) * discounts.sum() / len(documents)
        beats_chance = self._gain(scores, chance, risk=LUCK_RISK) > 0
        return beats_chance and self._gain(scores, reference, risk=LEARNING_RISK) > LEAST_GAIN

    def choose_lexical_weight(
        self,
        setting: Setting | None,
        lexical: LexicalIndex,
        texts: list[str],
        weights: Sequence[float],
    ) -> tuple[float, float]:
        """Return the best weight of the lexical score, and the mean nDCG with it."""
        found: list[list[Array]] = [[] for _ in weights]
        for held, queries, corpus, matches in self._searches(setting, whole=True):
            for block in query_blocks(*matches.shape):
                cosines, own = corpus.cosines(queries[block]), matches[block]
                overlaps = lexical.scores([texts[row] for row in held[block]])
                for weight, parts in zip(weights, found, strict=True):
                    mixed = (1 - weight) * cosines + weight * overlaps
                    parts.append(_ndcg(ranks_of_matches(mixed.__getitem__, own), own))
        scores = [np.concatenate(parts) for parts in found]
        best = self._best(scores, scores[0])
        return weights[best], float(scores[best].mean())
