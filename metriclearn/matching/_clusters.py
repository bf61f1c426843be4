"""This module joins duplicates into clusters, by average linkage on their probabilities.

Two clusters join only if their rows match on average, so one row that resembles both cannot chain
them together.
"""

import heapq
from collections import defaultdict

import numpy as np
import pandas as pd

from metriclearn._typing import Array
from metriclearn.constraints import Answers

# The pairs of a cluster grow with its square, so a larger one lists only those of its first row.
MOST_LISTED_ROWS = 1000


def _pairs_between(first: list[int], second: list[int]) -> Array:
    if len(first) + len(second) > MOST_LISTED_ROWS:
        larger, smaller = sorted((first, second), key=len, reverse=True)
        first, second = larger[:1], smaller
    return np.array([(one, other) for one in first for other in second])


def cluster(
    pairs: Array, probabilities: Array, answers: Answers, threshold: float, n_candidates: int
) -> tuple[Array, Array, Array]:
    """Return each row's cluster, the pairs within clusters, and the probability that joined each.

    Every answer holds. A pair that is not listed counts as no match, as long as the rows had room
    for it among their ``n_candidates``.
    """
    is_live = probabilities > min(0.02, threshold)
    groups, pairs, probabilities = answers.groups, pairs[is_live], probabilities[is_live]
    members: dict[int, list[int]] = defaultdict(list)
    is_involved = np.bincount(groups)[groups] > 1
    is_involved[pairs] = True
    joined, strengths = [np.empty((0, 2), np.intp)], [0.0]
    for row, group in zip(
        *(each.tolist() for each in (is_involved.nonzero()[0], groups[is_involved])), strict=True
    ):
        if members[group]:
            joined.append(_pairs_between(members[group], [row]))
            strengths.append(1.0)
        members[group].append(row)

    links: dict[int, dict[int, float]] = defaultdict(dict)
    for (one, other), value in zip(groups[pairs].tolist(), probabilities.tolist(), strict=True):
        if one != other:
            links[one][other] = links[other][one] = links[one].get(other, 0) + value
    for one, other in answers.apart.tolist():
        links[one][other] = links[other][one] = -np.inf

    def linkage(one: int, other: int) -> float:
        small, large = sorted((len(members[one]), len(members[other])))
        return links[one][other] / max(1, small * min(large, n_candidates))

    queue = [(-linkage(a, b), a, b) for a in links for b in links[a] if a < b]
    queue = [entry for entry in queue if -entry[0] > threshold]
    heapq.heapify(queue)
    while queue:
        queued, kept, gone = heapq.heappop(queue)
        if gone not in links[kept]:
            continue
        if (strength := linkage(kept, gone)) < -queued:
            # Clusters have grown since, and a linkage that rose was queued again then.
            if strength > threshold:
                heapq.heappush(queue, (-strength, kept, gone))
            continue
        if len(links[kept]) < len(links[gone]):
            kept, gone = gone, kept
        joined.append(_pairs_between(members[kept], members[gone]))
        strengths.append(min(strength, 1.0))
        members[kept] += members.pop(gone)
        del links[kept][gone], links[gone][kept]
        for other, value in links.pop(gone).items():
            del links[other][gone]
            links[kept][other] = links[other][kept] = links[kept].get(other, 0) + value
            if (strength := linkage(kept, other)) > threshold:
                heapq.heappush(queue, (-strength, kept, other))

    first_rows = np.arange(len(groups))
    for rows in filter(None, members.values()):
        first_rows[rows] = min(rows)
    labels = np.unique(first_rows, return_inverse=True)[1]
    return labels, np.sort(np.vstack(joined)), np.repeat(strengths, list(map(len, joined)))


def best_clusters(
    pairs: Array, probabilities: Array, labels: Array, threshold: float, n_candidates: int
) -> Array:
    """Mark the pairs between each new row and the cluster that it would join, if there is one."""
    links = pd.DataFrame({"row": pairs[:, 0], "label": labels[pairs[:, 1]], "sum": probabilities})
    sizes = np.bincount(labels).clip(max=n_candidates)[links["label"]]
    links["linkage"] = links.groupby(["row", "label"])["sum"].transform("sum") / sizes
    best = links.groupby("row")["linkage"].transform("idxmax").to_numpy(np.intp)
    return ((links["linkage"] > threshold) & (links["label"] == labels[pairs[best, 1]])).to_numpy()
