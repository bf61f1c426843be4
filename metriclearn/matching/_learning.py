"""This module learns to score pairs from a few answers, and from the pairs that it is sure of."""

from dataclasses import dataclass, replace

import numpy as np

from metriclearn._typing import Array
from metriclearn.constraints import Answers
from metriclearn.matching import _calibration, _partners
from metriclearn.matching._candidates import VERY_ALIKE, positions_in
from metriclearn.matching._choices import Choices
from metriclearn.matching._clusters import cluster
from metriclearn.matching._examples import Examples
from metriclearn.matching._features import Comparison
from metriclearn.matching._partners import MOST_EXTRA, STRICT, Graph
from metriclearn.matching._sides import Side
from metriclearn.matching._work import Work

# With fewer known matches, likely pairs fill the gap, each counting as half of one.
FEWEST_EXAMPLES, MOST_EXAMPLES = 100, 2000
# The weights that the plain similarity has before any learning, and in the prior.
FIRST_WEIGHT, PRIOR_WEIGHT = 15.0, 5.0
# Features are kept between rounds if there are at most this many values.
MOST_CACHED = 4 * 10**7


@dataclass(frozen=True)
class Scorer:
    """A linear score of centred features, its calibration, and each end's tolerance of partners."""

    centres: Array
    weights: Array
    curve: Array
    tolerances: Array

    @classmethod
    def untrained(cls, n_features: int, is_one_to_one: bool) -> "Scorer":
        """Go by the plain similarity, and take only rows that are very alike for matches."""
        weights = np.r_[FIRST_WEIGHT, np.zeros(n_features - 1)].astype(np.float32)
        tolerances = np.full(2, STRICT if is_one_to_one else 1.0)
        return cls(0 * weights, weights, _shifted(-FIRST_WEIGHT * VERY_ALIKE), tolerances)

    def terms(self, features: Array) -> Array:
        """Return what each feature adds to the score. A gap adds nothing."""
        return _centred(features, self.centres) * self.weights

    def scores(self, features: Array) -> Array:
        # Unlike a BLAS product, this gives equal rows equal scores wherever they stand.
        return np.einsum("ij,j->i", _centred(features, self.centres), self.weights)

    def log_odds(self, scores: Array) -> Array:
        return np.interp(scores, *self.curve)

    @property
    def even_score(self) -> float:
        """The score of a pair that is as likely to match as not."""
        return float(np.interp(0, *self.curve[::-1]))

    def score_pairs(
        self, comparison: Comparison, pairs: Array, work: Work, left: Side | None = None
    ) -> Array:
        def score(block: Array) -> Array:
            return self.scores(comparison.features(block, left))

        return np.concatenate(
            [np.empty(0), *work.map("Comparing", score, comparison.blocks(pairs))]
        )


def _shifted(offset: float) -> Array:
    """Return the calibration that adds an offset to the score."""
    return np.array([-1e4, 1e4]) + np.array([[0], [offset]])


def _centred(features: Array, centres: Array) -> Array:
    centred = features - centres
    centred[np.isnan(centred)] = 0
    return centred


class Learner:
    """The rounds of a fit. Each fits the weights, scores all candidates and calibrates them."""

    def __init__(
        self,
        comparison: Comparison,
        pairs: Array,
        answers: Answers,
        examples: Examples,
        n_candidates: int,
        work: Work,
        generator: np.random.Generator,
    ) -> None:
        sides = comparison.left, comparison.right
        graph = Graph.of(pairs, tuple(len(side.records) for side in sides[comparison.is_within :]))
        self._comparison, self._pairs, self._graph = comparison, pairs, graph
        self._answers, self._n_candidates = answers, n_candidates
        self._work, self._generator = work, generator
        self._implied = answers.implied(pairs)
        self._given = Graph.of(answers.pairs[answers.same], graph.sizes)
        self._known, self._sure = examples
        self._refused = positions_in(pairs, answers.pairs[~answers.same])
        self._cache: list[Array] = []
        if len(pairs) * len(comparison.owners) <= MOST_CACHED:
            self._cache = work.map("Comparing", comparison.features, comparison.blocks(pairs))

    def _scores(self, scorer: Scorer) -> Array:
        if self._cache:
            return np.concatenate(list(map(scorer.scores, self._cache)))
        return scorer.score_pairs(self._comparison, self._pairs, self._work)

    def _sample(self, items: Array, size: int) -> Array:
        return np.sort(self._generator.permutation(items)[: max(size, 0)])

    def _choices(self, scores: Array, guessed: Array, is_likely: Array, ends: Array) -> Choices:
        """Build the choices of the known matches, filled up with some ``guessed`` ones."""
        known = self._sample(self._known, MOST_EXAMPLES)
        guessed = self._sample(guessed[self._implied[guessed] == 0], FEWEST_EXAMPLES - len(known))
        matches = np.r_[known, guessed]
        is_rival = (self._implied < 0) | ((self._implied == 0) & ~is_likely)
        is_rival[matches] = False
        weights = np.r_[np.ones(len(known)), np.full(len(guessed), 0.5)]
        refused = self._sample(self._refused, MOST_EXAMPLES)
        return Choices.of(self._graph, scores, matches, weights, refused, is_rival, ends)

    def _features(self, candidates: Array) -> Array:
        compared, places = np.unique(candidates, return_inverse=True)
        blocks = self._comparison.blocks(self._pairs[compared])
        return np.vstack(self._work.workers.map(self._comparison.features, blocks))[places]

    def _fit_weights(self, choices: Choices) -> Scorer:
        comparison, features = self._comparison, self._features(choices.pairs)
        # A gap counts as halfway between the matches and their rivals.
        filled, shares = ~np.isnan(features), choices.shares
        totals = shares @ np.where(filled, features, 0)
        centres = (totals / (shares @ filled).clip(1e-12)).astype(np.float32)
        design = np.column_stack([_centred(features, centres), np.ones(len(features))])
        prior = np.r_[PRIOR_WEIGHT, np.zeros(len(centres))]
        precision = np.r_[np.ones(len(centres)), 0.01]
        lowest = np.where(np.r_[comparison.is_monotone, False], 0, -np.inf)
        weights = choices.fit(design, prior, precision, lowest, np.ones(2))
        # Until it is calibrated, the score is taken for log odds.
        curve = _shifted(weights[-1])
        return Scorer(centres, weights[:-1].astype(np.float32), curve, np.ones(2))

    def probabilities(self, log_odds: Array, tolerances: Array) -> Array:
        """Let the open pairs compete, and give those that follow from the answers 0 or 1."""
        probabilities = (self._implied > 0).astype(float)
        is_open, is_taken = self._implied == 0, self._given.degrees() > 0
        probabilities[is_open] = _partners.probabilities(
            self._graph.part(is_open), log_odds[is_open], tolerances, is_taken
        )
        return probabilities

    def _extras(self, scores: Array, examples: Array, one_to_one: bool | str) -> Array:
        if one_to_one != "auto":
            return np.full(2, 0.0 if one_to_one else np.inf)
        return _partners.extra_partners(self._graph, scores, examples, self._given)

    def learn(self, similarities: Array, one_to_one: bool | str) -> tuple[Scorer, Array, Array]:
        """Return the scorer, each candidate's probability, and each feature's lead in matches."""
        if not len(self._known) + len(self._sure):
            scorer = Scorer.untrained(len(self._comparison.owners), one_to_one in (True, 1))
            log_odds = scorer.log_odds(FIRST_WEIGHT * similarities)
            return scorer, self.probabilities(log_odds, scorer.tolerances), scorer.weights
        scorer, scores, choices = self._learn(similarities, one_to_one)
        terms = scorer.terms(self._features(choices.pairs))
        leads = np.where(choices.is_right, 1, -1) * choices.shares @ terms
        return scorer, self.probabilities(scorer.log_odds(scores), scorer.tolerances), leads

    def _learn(self, similarities: Array, one_to_one: bool | str) -> tuple[Scorer, Array, Choices]:
        guessed = self._sure
        # A third record is always to be expected, and would be trained on as a rival of the second.
        if self._graph.is_within and one_to_one not in (True, 1):
            return self._learn_with_many_partners(similarities, guessed)
        is_likely, both = np.zeros(len(similarities), bool), np.arange(2)
        choices = self._choices(similarities, guessed, is_likely, both)
        scorer = self._fit_weights(choices)
        scores = self._scores(scorer)
        extras = self._extras(scores, choices.pairs[choices.is_right], one_to_one)
        if (extras > MOST_EXTRA).all():
            return self._learn_with_many_partners(similarities, guessed)

        ends = np.flatnonzero(extras <= MOST_EXTRA)
        n_rounds = 3 if len(self._known) < FEWEST_EXAMPLES else 2 if extras.any() else 1
        for n_left in reversed(range(n_rounds)):
            tolerances = _partners.find_tolerances(self._graph, scorer.log_odds(scores), extras)
            if extras.any():
                is_likely = self.probabilities(scorer.log_odds(scores), tolerances) > 0.5
            choices = self._choices(scores, guessed, is_likely, ends)
            curve = _calibration.by_hidden_partners(
                self._graph, scores, choices, tolerances, len(self._known)
            )
            scorer = replace(scorer, curve=curve)
            log_odds = scorer.log_odds(scores)
            tolerances = _partners.find_tolerances(self._graph, log_odds, extras)
            if n_left:
                is_likely = self.probabilities(log_odds, tolerances) > 0.5
                guessed = np.flatnonzero(is_likely) if is_likely.any() else guessed
                scorer = self._fit_weights(self._choices(scores, guessed, is_likely, ends))
                scores = self._scores(scorer)
        return replace(scorer, tolerances=tolerances), scores, choices

    def _learn_with_many_partners(
        self, similarities: Array, guessed: Array
    ) -> tuple[Scorer, Array, Choices]:
        # Exact copies match under any threshold, so they say nothing of where it lies.
        is_telling = similarities < 0.999
        known = self._known[is_telling[self._known]]

        def calibrate(scores: Array, guess: float) -> Array:
            answered = scores[known], scores[self._refused]
            return _calibration.by_known_share(scores[is_telling], *answered, guess)

        scores = FIRST_WEIGHT * similarities
        curve = calibrate(scores, FIRST_WEIGHT / 2)
        for _ in range(2):
            probabilities = self.probabilities(np.interp(scores, *curve), np.ones(2))
            is_likely = probabilities > 0.5
            if self._graph.is_within:
                given = self._answers, 0.5, self._n_candidates
                labels = cluster(self._pairs, probabilities, *given)[0]
                is_likely |= np.equal(*labels[self._pairs.T])
            guessed = np.flatnonzero(is_likely) if is_likely.any() else guessed
            choices = self._choices(scores, guessed, is_likely, np.arange(2))
            scorer = self._fit_weights(choices)
            scores = self._scores(scorer)
            curve = calibrate(scores, scorer.even_score)
        return replace(scorer, curve=curve), scores, choices
