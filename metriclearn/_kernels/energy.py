"""These loops compute the LMNN loss that a query would add under each label."""

from metriclearn._kernels._compile import inlined, kernel
from metriclearn._typing import Array


@inlined
def _hinge_sum(distances: Array, radius: float) -> float:
    total = 0.0
    for row in range(len(distances)):
        total += max(radius - distances[row], 0.0)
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
    distances: Array, bounds: Array, radii: Array, margin: float, nearest: Array, own: Array
) -> None:
    """Compute the per-class terms of the energy from one query's squared distances.

    ``nearest[c]`` receives the smallest distances to class c. ``own[c, 0]`` receives the hinges in
    which that class's rows would be the query's impostors, and ``own[c, 1]`` those in which the
    query is theirs. ``radii[j, i]`` is the margin plus row i's distance to its target j.
    """
    for label in range(len(nearest)):
        members = distances[bounds[label] : bounds[label + 1]]
        _keep_smallest(members, nearest[label])
        as_anchor = as_impostor = 0.0
        for target in range(min(nearest.shape[1], len(members))):
            as_anchor += _hinge_sum(members, margin + nearest[label, target])
            their_radii = radii[target, bounds[label] : bounds[label + 1]]
            for row in range(len(members)):
                as_impostor += max(their_radii[row] - members[row], 0.0)
        own[label, 0], own[label, 1] = as_anchor, as_impostor
