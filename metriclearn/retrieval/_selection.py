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
from metriclearn.retrieval._folds import Fold, folds_of, keep_matches
from metriclearn.retrieval._lexical import LexicalIndex
from metriclearn.retrieval._maps import Maps, Shifts, project, unit_rows
from metriclearn.retrieval._one_table import leave_out
from metriclearn.retrieval._training import Trainer, sample_rows
from metriclearn.validation import assured_gain, find_units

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

SHIFTS = (0.0, 0.07, 0.15, 0.4, 1.0)
# The first stays unless another is clearly better, since easy matches cannot show its use.
LEXICAL_WEIGHTS = (0.3, 0.0, 0.05, 0.1, 0.2, 0.45, 0.6, 0.75, 0.9, 1.0)


class Setting(NamedTuple):
    """A setting says how long to train, how much identity to blend in and how far to shift."""

    n_iter: int = 0
    alpha: float = math.inf
    shift: float = 0.0


class Scores(NamedTuple):
    """The nDCG of held-out queries, and of those with new documents if only these are matches."""

    typical: Array
    new: Array


class Search(NamedTuple):
    """A fold's held-out queries, mapped, with their matches in a corpus and their own rows."""

    fold: Fold
    queries: Array
    corpus: Corpus
    matches: sparse.csr_array
    own: Array


def _checkpoints(max_iter: int) -> Iterator[int]:
    steps = 0
    while steps < max_iter:
        yield steps
        steps = max(4, 2 * steps) if steps < 32 else steps * 3 // 2
    yield max_iter


def _ndcg(ranks: Array, matches: sparse.csr_array, depth: int = DEPTH) -> Array:
    return scores_by_query(ranks, matches, depth)[f"ndcg@{depth}"]


class Validation:
    """A validation scores candidates by the nDCG of queries that their training never saw.

    ``own`` has the row of the corpus that each query is, or -1. ``tolerance`` is the nDCG that
    documents with no known match may lose.
    """

    def __init__(
        self,
        trainer: Trainer,
        queries: Array,
        own: Array,
        documents: Array,
        originals: Array,
        matches: sparse.csr_array,
        tolerance: float | None,
        generator: np.random.Generator,
    ) -> None:
        self._trainer, self._queries, self._own, self._matches = trainer, queries, own, matches
        self._documents, self._originals, self._tolerance = documents, originals, tolerance
        self._units = find_units(unit_rows(queries))
        if not self._units.any():  # all point the same way
            self._units = np.arange(len(queries))
        self._folds = folds_of(matches, self._units, originals, tolerance is not None, generator)
        self._held = np.concatenate([fold.held[fold.is_typical] for fold in self._folds])
        self._pool: Array | slice = slice(None)
        if len(documents) > 2 * MOST_COMPARED:
            self._pool = self._pooled_rows(generator)
        self._pooled_documents = documents[self._pool]
        self._weights: list[Array] = []

    def _pooled_rows(self, generator: np.random.Generator) -> Array:
        documents, held = self._documents, np.concatenate([fold.held for fold in self._folds])
        hard, _ = highest_scores(
            lambda block: inner_products(self._queries[held[block]], documents),
            *(len(held), len(documents), HARD_NEGATIVES),
        )
        drawn = sample_rows(len(documents), MOST_COMPARED, generator)
        rows = self._matches[held].indices, drawn, hard.ravel(), self._own[held].clip(min=0)
        return np.unique(np.concatenate(rows))

    def _searches(self, setting: Setting | None, whole: bool) -> Iterator[Search]:
        """Yield each fold's search. None is no learning."""
        rows = slice(None) if whole else self._pool
        documents = self._documents if whole else self._pooled_documents
        for fold, weights in zip(self._folds, self._weights, strict=True):
            maps, shifts, own = Maps(), Shifts.none(), self._own[fold.held]
            if setting is not None:
                maps = self._trainer.maps(weights, setting.alpha)
            if setting is not None and setting.shift:
                known = project(self._queries, maps.query), fold.known[:, rows]
                shifts = Shifts.toward_queries(*known, self._originals[rows], setting.shift)
            if not isinstance(rows, slice):
                own = np.where(own < 0, own, np.searchsorted(rows, own))
            queries = project(self._queries[fold.held], maps.query)
            corpus = Corpus(documents, maps.document, shifts)
            yield Search(fold, queries, corpus, self._matches[fold.held][:, rows], own)

    def scores(self, setting: Setting | None, *, whole: bool = True, depth: int = DEPTH) -> Scores:
        """Score the held-out queries, in the whole corpus or in the pool."""

        def of(search: Search) -> Scores:
            fold, queries, corpus, matches, own = search
            ranks = ranks_of_matches(
                lambda b: leave_out(corpus.scores(queries[b]), own[b]), matches
            )
            new = keep_matches(matches, fold.is_new)
            new = new[np.flatnonzero(np.diff(new.indptr))]
            return Scores(
                _ndcg(ranks, matches, depth)[fold.is_typical],
                _ndcg(ranks[fold.is_new], new, depth) if new.nnz else np.empty(0),
            )

        found = map(of, self._searches(setting, whole))
        return Scores(*map(np.concatenate, zip(*found, strict=True)))

    def _gain(self, scores: Array, reference: Array, **risk: Any) -> float:
        return assured_gain(scores - reference, units=self._units[self._held], **risk)

    def _best(self, candidates: Sequence[Array], reference: Array) -> int:
        return int(np.argmax([self._gain(scores, reference) for scores in candidates]))

    def _train(self, alpha: float, max_iter: int) -> int:
        """Train the folds side by side, keep their best weights and return that number of steps."""
        descents = [self._trainer.descend(fold.known) for fold in self._folds]
        best_score, best_steps, best_weights, done = -math.inf, 0, self._weights, -1
        for steps in _checkpoints(max_iter):
            self._weights = [next(islice(path, steps - done - 1, None)) for path in descents]
            # With no cut-off, the score sees progress even before matches reach the first page.
            depth, done = len(self._pooled_documents), steps
            score = self.scores(Setting(steps, alpha), whole=False, depth=depth).typical.mean()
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

        def spares_new_documents(candidate: Setting) -> bool:
            # Shorter vectors lose something without any learning.
            losses = pooled(Setting()).new - pooled(candidate).new
            return self._tolerance is None or not len(losses) or losses.mean() <= self._tolerance

        def best_of(settings: list[Setting]) -> Setting:
            settings = list(filter(spares_new_documents, settings)) or settings[:1]
            scores = [pooled(each).typical for each in settings]
            return settings[self._best(scores, pooled(None).typical)]

        if alpha is None:
            # A few queries cannot tell a bold map from a lucky one, so it needs clear evidence.
            alphas = [(1 + first) / share - 1 for share in (1, 0.75, 0.5, 0.25)] + [math.inf]
            setting = best_of([setting._replace(alpha=each) for each in alphas])
            bold = setting._replace(alpha=0.0)
            gain = self._gain(pooled(bold).typical, pooled(setting).typical, risk=BOLD_RISK)
            setting = bold if gain > 0 and spares_new_documents(bold) else setting
        return best_of([setting._replace(shift=shift) for shift in shifts])

    def shows_gain(self, scores: Array, reference: Array) -> bool:
        """Say whether scores beat a reference, and are no lucky draw among random rankings."""
        documents, matches = self._documents, self._matches[self._held]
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
        for fold, queries, corpus, matches, own in self._searches(setting, whole=True):
            for block in query_blocks(*matches.shape):
                cosines, wanted = corpus.cosines(queries[block]), matches[block]
                overlaps = lexical.scores([texts[row] for row in fold.held[block]])
                for weight, parts in zip(weights, found, strict=True):
                    mixed = leave_out((1 - weight) * cosines + weight * overlaps, own[block])
                    ranks = ranks_of_matches(mixed.__getitem__, wanted)
                    parts.append(_ndcg(ranks, wanted)[fold.is_typical[block]])
        scores = [np.concatenate(parts) for parts in found]
        best = self._best(scores, scores[0])
        return weights[best], float(scores[best].mean())
