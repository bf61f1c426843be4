"""This loop sums LMNN's triplet hinge loss over each row's targets and impostors."""

from metriclearn._kernels._compile import kernel
from metriclearn._typing import Array


@kernel
def hinge_slopes(
    distances: Array, starts: Array, n_targets: Array, margin: float, width: float, weights: Array
) -> tuple[float, float, float, float]:
    """Sum the hinge loss, its Huber-smoothed version, that version's slopes, and its tangents.

    The smoothing is quadratic over an interval of length ``width``. Each row lists its
    ``n_targets`` targets and then its impostors. ``weights`` receives the derivative of the
    smoothed sum with respect to each of the squared ``distances``.
    """
    exact = smoothed = slopes = tangent = 0.0
    steepness = 1 / width
    for row in range(len(n_targets)):
        # Slices spare the inner loop a check for negative indices, which would stop it vectorising.
        split = starts[row] + n_targets[row]
        to_impostors = distances[split : starts[row + 1]]
        impostor_weights = weights[split : starts[row + 1]]
        for impostor in range(len(impostor_weights)):
            impostor_weights[impostor] = 0.0
        for target in range(starts[row], split):
            radius = margin + distances[target]
            target_weight = 0.0
            for impostor in range(len(to_impostors)):
                excess = radius - to_impostors[impostor]
                slope = min(1.0, max(0.0, 0.5 + excess * steepness))
                exact += max(excess, 0.0)
                smoothed += slope * (excess + 0.5 * width * (1.0 - slope))
                tangent += slope * excess
                target_weight += slope
                impostor_weights[impostor] -= slope
            weights[target] = target_weight
            slopes += target_weight
    return exact, smoothed, slopes, tangent
