"""This module fits a linear score by which each matched row chooses its partner, or none.

Known matches hold no row without a partner, so each also counts with its partner hidden. It must
then choose none of the candidates that remain.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize

from metriclearn._typing import Array
from metriclearn.matching._partners import Graph
from metriclearn.matching._text import ranges

N_RIVALS = 15


class Choices(NamedTuple):
    """The pairs among which rows choose.

    An option is a pair, the choice that it belongs to, and whether it is the right one. A choice
    is made by one end of a match, or has a pair that was answered "no" as its only option.
    """

    pairs: Array
    choices: Array
    is_right: Array
    # The end of the pair at which the choosing row stands, or -1 for a refused pair.
    option_ends: Array
    choice_ends: Array
    weights: Array

    @classmethod
    def of(
        cls,
        graph: Graph,
        scores: Array,
        matches: Array,
        weights: Array,
        refused: Array,
        is_rival: Array,
        ends: Array,
    ) -> "Choices":
        """Let the given ends of each match choose between it and their best rivals."""
        rows = graph.ends[ends][:, matches].ravel()
        is_choosing = np.zeros(graph.n_rows, bool)
        is_choosing[rows] = True
        rival_ends, rivals = np.nonzero(is_choosing[graph.ends] & is_rival)
        owners = graph.ends[rival_ends, rivals]
        order = np.lexsort((-scores[rivals], owners))
        starts, stops = (np.searchsorted(owners[order], rows, side) for side in ("left", "right"))
        lengths = np.minimum(stops - starts, N_RIVALS)
        taken, own = order[ranges(starts, lengths)], np.arange(len(rows))
        choice_ends, no_end = np.repeat(ends, len(matches)), np.full(len(refused), -1)
        return cls(
            np.r_[np.tile(matches, len(ends)), rivals[taken], refused],
            np.r_[own, np.repeat(own, lengths), len(own) + np.arange(len(refused))],
            np.arange(len(own) + len(taken) + len(refused)) < len(own),
            np.r_[choice_ends, rival_ends[taken], no_end],
            np.r_[choice_ends, no_end],
            np.r_[np.tile(weights, len(ends)) / len(ends), np.ones(len(refused))],
        )

    @property
    def shares(self) -> Array:
        """Each option's share among the right options, or among the wrong ones."""
        return 1 / np.bincount(self.is_right)[self.is_right.astype(int)]

    def fit(
        self,
        features: Array,
        prior: Array,
        precision: Array,
        lowest: Array,
        hidden: Array,
        offsets: Array | float = 0.0,
    ) -> Array:
        """Return the most probable coefficients under a normal prior, each at least ``lowest``.

        ``hidden`` says for each end how often a row's partner is absent for each time it is there.
        """
        is_refusal, n_choices = self.choice_ends < 0, len(self.weights)
        with_partner = self.weights * ~is_refusal
        without = self.weights * np.where(is_refusal, 1, hidden[self.choice_ends])
        chosen = with_partner[self.choices] * self.is_right

        def loss(coefficients: Array) -> tuple[float, Array]:
            scores = features @ coefficients + offsets
            odds = np.exp(scores.clip(-300, 300))
            wrong = odds * ~self.is_right
            rest = 1 + np.bincount(self.choices, wrong, n_choices)
            total = 1 + np.bincount(self.choices, odds, n_choices)
            value = with_partner @ np.log(total) + without @ np.log(rest) - chosen @ scores
            slopes = odds * (with_partner / total)[self.choices] - chosen
            slopes += wrong * (without / rest)[self.choices]
            pull = precision * (coefficients - prior)
            return value + pull @ (coefficients - prior) / 2, slopes @ features + pull

        options = {"maxiter": 150}
        return minimize(
            loss, prior, jac=True, method="L-BFGS-B", bounds=Bounds(lowest), options=options
        ).x
