"""This module turns scores into log odds, from matches alone or with a few refused pairs.

A calibration is an increasing curve, given as a row of scores and a row of their log odds.
"""

import numpy as np
from scipy.special import expit, log_expit, logit

from metriclearn._typing import Array
from metriclearn.matching._choices import Choices
from metriclearn.matching._partners import Graph, compete

N_ROUNDS = 5
SLOPES = 2.0 ** np.arange(-1.5, 2, 0.5)
# How strongly a threshold is drawn to scores that few pairs have.
VALLEY_POWER = 3


def by_hidden_partners(
    graph: Graph, scores: Array, choices: Choices, tolerances: Array, n_held: int
) -> Array:
    """Calibrate where the rows of an end have one partner at most.

    The share of rows that have a partner decides how much the hidden partners count, and follows
    in turn from the probabilities. ``n_held`` is the number of known matches.
    """
    origin = float(np.quantile(scores[choices.pairs[choices.is_right]], 0.1))
    is_live = scores > origin - 15
    is_live[choices.pairs] = True
    graph, scores = graph.part(is_live), scores[is_live] - origin
    options = (np.cumsum(is_live) - 1)[choices.pairs]
    features = np.column_stack([scores[options], np.ones(len(options))])
    sizes = np.full(2, graph.n_rows / 2) if graph.is_within else np.array(graph.sizes)
    line = prior = np.ones(2)
    for _ in range(N_ROUNDS):
        log_odds = line[0] * scores + line[1]
        rivalry = compete(graph, log_odds, tolerances)
        n_matches = max(expit(log_odds + rivalry.sum(axis=0)).sum(), n_held, 1)
        matched = (n_matches / sizes).clip(0.001, 0.99)
        # A choice holds the rivals at its own end. Those at the other end lower each option.
        own = np.where(choices.option_ends < 0, 0, rivalry[choices.option_ends, options])
        offsets = rivalry[:, options].sum(axis=0) - own
        bounds = np.array([1, 0.01]), np.array([0.2, -np.inf])
        line = choices.fit(features, prior, *bounds, (1 - matched) / matched, offsets)
    knots = np.array([-1e4, 1e4])
    return np.array([origin + knots, line[0] * knots + line[1]])


def _n_random(scores: Array, matches: Array) -> int:
    """Estimate how many of the known matches are a random sample of all.

    Half of those score above the median match, while pairs that were asked about lie far lower.
    """
    if not len(matches):
        return 0
    median = np.median(np.r_[scores[scores >= np.quantile(matches, 0.1)], matches.max()])
    return min(len(matches), 2 * int(np.sum(matches >= median)))


def by_known_share(scores: Array, matches: Array, refused: Array, guess: float) -> Array:
    """Calibrate where a row may have many partners, so that no pair is known to differ.

    If the known matches are a random sample, each pair is among them with a chance in proportion
    to its probability. That gives a likelihood for each logistic curve, and the result is the mean
    of the curves under it. ``matches`` and ``refused`` are scores, and ``guess`` is a threshold
    that holds until they say otherwise.
    """
    everything = np.r_[scores, matches, matches - 1, refused, guess - 5, guess + 5]
    counts, edges = np.histogram(scores, 200, (everything.min(), everything.max()))
    centres = (edges[1:] + edges[:-1]) / 2
    thresholds = centres[::2, None]
    curves = expit(SLOPES[:, None, None] * (centres - thresholds))
    n_matches = curves @ counts + 1
    evidence = -_n_random(scores, matches) * np.log(n_matches)
    is_rejected = curves @ np.histogram(matches, edges)[0] < len(matches) / 2
    evidence[is_rejected] = -np.inf
    for sign, answered in ((1, matches), (-1, refused)):
        margins = sign * SLOPES[:, None, None] * (centres - thresholds)
        evidence += log_expit(margins) @ np.histogram(answered, edges)[0]
    near = np.exp(-((centres - thresholds) ** 2) / 2) @ counts + 1
    # The few pairs below the bulk of the candidates form a tail, and no valley.
    near[thresholds[:, 0] < np.median(everything)] = near.max()
    evidence -= VALLEY_POWER * np.log(near / n_matches)
    evidence -= 2 * np.log(SLOPES[:, None]) ** 2 + ((thresholds.T - guess) / 4) ** 2 / 2
    posterior = np.exp(evidence - evidence.max())
    probabilities = np.tensordot(posterior / posterior.sum(), curves)
    log_odds = logit(probabilities.clip(1e-12, 1 - 1e-12))
    return np.array([np.r_[-1e4, centres, 1e4], np.r_[-1e4, log_odds, 1e4]])
