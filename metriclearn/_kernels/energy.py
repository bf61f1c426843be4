"""The LMNN loss that a query would add under each label."""

from metriclearn._kernels._compile import inlined, kernel
from metriclearn._typing import Array


@inlined
def _shortfall(distances: Array, reach: float) -> float:
    total = 0.0
    for row in range(len(distances)):
        total += max(reach - distances[row], 0.0)
    return total


@inlined
def _keep_smallest(distances: Array, smallest: Array) -> None:
    for slot in range(len(smallest)):
        smallest[slot] = float("inf")
    for distance in distances:
        slot = len(smallest) - 1
        if distance < smallest[slot]:
            while slot > 0 and smallest[slot - 1] > distance:
                smallest[slot] = smallest[slot - 1]
                slot -= 1
            smallest[slot] = distance


@kernel
def class_targets(
    distances: Array, bounds: Array, reaches: Array, margin: float, nearest: Array, own: Array
) -> None:
    """Work out, from one query's squared distances, what depends on a single class's rows.

    ``nearest[c]`` receives the smallest distances to class c. ``own[c, 0]`` receives the hinges in
    which that class's rows would be the query's impostors, and ``own[c, 1]`` those in which the
    query is theirs. ``reaches[j, i]`` is the margin plus row i's distance to its target j.
    """
    for label in range(len(nearest)):
        members = distances[bounds[label] : bounds[label + 1]]
        _keep_smallest(members, nearest[label])
        invaded = invading = 0.0
        for target in range(min(nearest.shape[1], len(members))):
            invaded += _shortfall(members, margin + nearest[label, target])
            their_reach = reaches[target, bounds[label] : bounds[label + 1]]
            for row in range(len(members)):
                invading += max(their_reach[row] - members[row], 0.0)
        own[label, 0], own[label, 1] = invaded, invading
