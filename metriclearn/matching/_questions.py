"""This module chooses the pairs that are most worth asking about."""

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from metriclearn._typing import Array
from metriclearn.constraints import Answers


def choose_questions(
    pairs: Array, probabilities: Array, answers: Answers, clusters: Array | None, n: int
) -> Array:
    """Return up to n open pairs, those with the most at stake first.

    No answer can follow from those to the others. A row, or a cluster of duplicates, is asked about
    a second time only when the rest have had their turn.
    """
    is_open = (answers.implied(pairs) == 0) & (probabilities > 0)
    pairs, doubts = pairs[is_open], np.minimum(probabilities, 1 - probabilities)[is_open]
    groups = answers.groups_of(pairs)
    subjects = groups if clusters is None else clusters[pairs]
    # A second question must close no circle, in which the other answers could settle it.
    linked = DisjointSet(np.unique(answers.apart).tolist())
    for one, other in answers.apart.tolist():
        linked.merge(one, other)
    chosen: list[int] = []
    asked: set[int] = set()
    order = np.argsort(-doubts, kind="stable")
    for is_first_turn in (True, False):
        for place in order:
            if len(chosen) == n:
                break
            (one, other), about = groups[place].tolist(), subjects[place].tolist()
            linked.add(one)
            linked.add(other)
            if asked.isdisjoint(about) if is_first_turn else not linked.connected(one, other):
                linked.merge(one, other)
                chosen.append(place)
                asked.update(about)
    return pairs[chosen].astype(np.intp)
