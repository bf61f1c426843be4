"""Choosing the pairs whose answers would settle the most rows."""

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial.distance import cdist

from metriclearn._typing import Array
from metriclearn.clustering._cells import Cells
from metriclearn.constraints import Answers

# Each nearer group makes the answer "same" this much less likely.
DECAY = 0.3
MOST_CANDIDATES = 30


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
    rivals: dict[int, set[int]] = {group: set() for group in joined}
    for first, second in answers.apart.tolist():
        rivals[first].add(second)
        rivals[second].add(first)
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
