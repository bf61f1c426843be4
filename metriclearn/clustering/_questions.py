"""Choosing the pairs whose answers would settle the most rows."""

from collections import defaultdict

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial.distance import cdist

from metriclearn._typing import Array
from metriclearn.clustering._cells import Cells
from metriclearn.constraints import Answers

# Each nearer group makes the answer "same" this much less likely.
DECAY = 0.3
MOST_CANDIDATES = 30


def _rivals(answers: Answers) -> dict[int, set[int]]:
    rivals = defaultdict(set)
    for first, second in answers.apart.tolist():
        rivals[first].add(second)
        rivals[second].add(first)
    return rivals


def join_forced(answers: Answers, n_clusters: int) -> Answers:
    """Add "same" for groups that have only one cluster left, and have it in common.

    They differ from the same ``n_clusters - 1`` groups, which all differ from each other.
    """
    while True:
        rivals, rows = _rivals(answers), answers.pairs.ravel()
        row_of = dict(zip(answers.groups[rows].tolist(), rows.tolist(), strict=True))
        first_rows: dict[frozenset[int], int] = {}
        forced = []
        for group, others in rivals.items():
            clique: set[int] = set()
            for other in sorted(others, key=lambda each: (-len(rivals[each]), each)):
                if len(clique) < n_clusters - 1 and clique <= rivals[other]:
                    clique.add(other)
            if len(clique) == n_clusters - 1:
                first = first_rows.setdefault(frozenset(clique), row_of[group])
                forced += [(first, row_of[group])] * (first != row_of[group])
        if not forced:
            return answers
        same = np.r_[answers.same, np.ones(len(forced), bool)]
        answers = Answers(np.vstack([answers.pairs, forced]), same, len(answers.groups))


def _ranked_questions(cells: Cells, answers: Answers) -> Array:
    """List the open questions by the rows that a "same" would join, times its chance."""
    _, sets = np.unique(answers.groups[cells.rows], return_inverse=True)
    sizes = np.bincount(sets, np.bincount(cells.of_rows))
    questions, values = [], []
    for number, size in enumerate(sizes):
        own = np.flatnonzero(sets == number)
        table = cdist(cells.centres[own], cells.centres)
        order = np.argsort(table.min(axis=0), kind="stable")
        others = order[np.sort(np.unique(sets[order], return_index=True)[1])]
        others = others[sets[others] != number]
        pairs = cells.rows[np.c_[own[table.argmin(axis=0)[others]], others]]
        ranks = np.flatnonzero(answers.implied(pairs) == 0)[:MOST_CANDIDATES]
        questions.append(pairs[ranks])
        values.append(np.minimum(size, sizes[sets[others[ranks]]]) * DECAY**ranks)
    ranked = np.vstack(questions)[np.argsort(-np.concatenate(values), kind="stable")]
    return ranked[np.sort(np.unique(answers.groups_of(ranked), axis=0, return_index=True)[1])]


def choose_questions(cells: Cells, answers: Answers, count: int) -> Array:
    """Return open questions. Those that others among them might settle come last."""
    ranked = _ranked_questions(cells, answers)
    joined = DisjointSet(np.unique(answers.groups[cells.rows]).tolist())
    rivals = _rivals(answers)
    chosen: list[int] = []
    for place, groups in enumerate(answers.groups_of(ranked).tolist()):
        first, second = (joined[group] for group in groups)
        if first != second and rivals[first].isdisjoint(joined.subset(second)):
            joined.merge(first, second)
            rivals[joined[first]] = rivals[first] | rivals[second]
            chosen.append(place)
        if len(chosen) == count:
            break
    return np.vstack([ranked[chosen], np.delete(ranked, chosen, axis=0)])[:count]
