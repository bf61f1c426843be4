"""This module picks the matches to learn from, among the known ones and the clear candidates."""

from typing import NamedTuple

import numpy as np

from metriclearn._typing import Array
from metriclearn.matching._candidates import VERY_ALIKE
from metriclearn.matching._partners import Graph

# The share of the sure pairs that may be favourites by chance.
MOST_FALSE_SHARE = 0.2
# That estimate runs low: even tables with no match in common come down to about this.
SHARE_AMONG_STRANGERS = 0.03


class Examples(NamedTuple):
    """The positions among the candidates of known matches, and of open pairs that surely match."""

    known: Array
    sure: Array


def _clarity(graph: Graph, similarities: Array) -> Array:
    """Say how clearly the rows of each pair are each other's favourites, or else give -inf."""
    leads = similarities - graph.rivals(similarities, 0).max(axis=0)
    return np.where((leads >= 0) & (similarities > 0), leads + similarities / 2, -np.inf)


def _sure_pairs(graph: Graph, similarities: Array, known: Array) -> Array:
    """Return the pairs that are clear favourites of both their rows. ``known`` marks matches.

    The favourites that emerge once those are hidden show how clear a pair gets by chance. Where
    rows have several partners they are matches too, so the most alike count in any case.
    """
    clarity = _clarity(graph, similarities)
    is_favourite = np.isfinite(clarity)
    ranked = np.flatnonzero(is_favourite)[np.argsort(-clarity[is_favourite], kind="stable")]
    by_chance = np.sort(_clarity(graph.part(~is_favourite), similarities[~is_favourite]))
    places = np.arange(1, len(ranked) + 1)
    false_shares = (1 + len(by_chance) - np.searchsorted(by_chance, clarity[ranked])) / places
    is_sure = places <= places[false_shares <= MOST_FALSE_SHARE].max(initial=0)
    if false_shares.min(initial=1) > SHARE_AMONG_STRANGERS:
        typical = clarity[known & is_favourite]
        is_sure &= clarity[ranked] >= (np.quantile(typical, 0.25) if len(typical) else np.inf)
    return ranked[is_sure | ((similarities[ranked] > VERY_ALIKE) & (places <= 1 + len(ranked) / 5))]


def pick_examples(
    graph: Graph, similarities: Array, implied: Array, known: Array, is_found: Array
) -> Examples:
    """Pick typical matches. ``is_found`` marks the ``known`` ones that the search found unaided."""
    sure = _sure_pairs(graph, similarities, implied > 0)
    # The others are mistakes, or unlike any pair that will be scored.
    known = known[is_found] if 2 * is_found.sum() > len(known) else known
    # Matches from a join on an exact key would teach that all matches are nearly identical.
    is_easy = similarities[known] > (np.quantile(similarities[sure], 0.6) if len(sure) else 1)
    if is_easy.sum() > 0.75 * len(known) and np.sum(implied[sure] == 0) > len(known) / 2:
        known = known[~is_easy | (is_easy.cumsum() <= max(10, np.sum(~is_easy) / 3))]
    return Examples(known, sure[implied[sure] == 0])
