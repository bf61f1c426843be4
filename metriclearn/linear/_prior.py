"""The diagonal matrix towards which ``alpha`` pulls a learned metric."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from metriclearn._linalg import cholesky, column_moments, dense
from metriclearn._threads import Workers
from metriclearn._typing import Array, Samples
from metriclearn._validation import check_option
from metriclearn.constraints import ClassRanges
from metriclearn.distances import own_rows, search_neighbors, squared_differences
from metriclearn.linear._working_basis import MOST_DIMENSIONS, needs_low_rank

PRIORS = ("auto", "diagonal", "isotropic")
# A feature is rare if less than about this share of the rows differ from its median.
RARE_SHARE = 0.05


class Prior(NamedTuple):
    """A diagonal prior. Multiplied by ``scales``, the features have a Euclidean one."""

    kind: str
    scales: Array  # 0 for a constant feature
    # The variance to add to each scaled feature, so that whitening cannot magnify a rare one.
    floors: Array
    rarity: float  # the mean over features, each from 0 if it is not rare to 1


class KnownPairs(NamedTuple):
    """The row indices of similar and of dissimilar pairs."""

    similar: Array
    dissimilar: Array


# Pairs, a number for each row, or the classes, in whose order the rows must then be.
Known = KnownPairs | Array | ClassRanges


def distinct_pairs(pairs: Array) -> Array:
    """Return each pair once, so that repeating it differs in nothing from raising its weight."""
    keys = np.sort(np.minimum(*pairs.T) * 2**31 + np.maximum(*pairs.T))
    return np.column_stack(np.divmod(keys[np.diff(keys, prepend=-1) > 0], 2**31))


def scarcity(X: Samples, scales: Array, n_constraints: int) -> float:
    """Return how many times stronger a prior should be than if constraints were plentiful.

    A scatter matrix from m differences in d dimensions has a relative variance of about d / m.
    """
    return 1 + 5 * min(np.count_nonzero(scales), X.shape[0]) / max(n_constraints, 1)


def check_prior(prior: Any) -> None:
    if np.ndim(prior) != 2:
        check_option("prior", prior, PRIORS)


def prior_factor(prior: Any, n_features: int) -> Array:
    """Return the upper triangular R for which a given prior matrix is RᵀR."""
    matrix = check_array(prior, dtype=np.float64, input_name="prior")
    is_square = matrix.shape == (n_features, n_features)
    is_symmetric = is_square and np.abs(matrix - matrix.T).max() <= 1e-6 * np.abs(matrix).max()
    if not is_symmetric or (upper := cholesky(matrix)) is None:
        raise ValueError(
            f"prior must be a symmetric, positive definite matrix of side {n_features}."
        )
    return upper


def feature_variances(X: Samples) -> Array:
    """Return the variances, or refuse features from which no distance can be learned."""
    variances = column_moments(X)[1]
    if not variances.max() < 1e280:
        raise ValueError("The squares of some features overflow float64. Scale the features down.")
    if not variances.any():
        raise ValueError("Every feature of X is constant, so there is no distance to learn.")
    return variances


def feature_spreads(X: Samples, variances: Array) -> tuple[Array, Array]:
    """Return the unit of each feature, and its rarity from 0 to 1.

    The unit is the standard deviation. But a rare category has a tiny one, and dividing by it would
    let that category outweigh all other features. So a feature with two values has their difference
    as its unit, and any other rare feature the deviation that it would have if it were not rare.
    """
    n_rows, n_features = X.shape
    sample = X[:: max(1, n_rows // 1000)]
    if sparse.issparse(X):
        n_stored, medians = np.bincount(X.indices, minlength=n_features), np.zeros(n_features)
        filled = np.flatnonzero(n_stored >= n_rows / 2)
        medians[filled] = np.quantile(dense(sample[:, filled]), 0.5, axis=0, method="lower")
        n_others = np.bincount(X.indices, X.data != medians[X.indices], n_features)
        n_others += (n_rows - n_stored) * (medians != 0)
    else:
        medians = np.sort(sample.T.copy())[:, (len(sample) - 1) // 2]
        n_others = np.count_nonzero(medians != X, axis=0)
    # The mean and the mean square of the departures from the median, among the rows that depart.
    shifts = n_rows * (X.mean(axis=0) - medians) / n_others.clip(min=1)
    squares = (n_rows * variances + (shifts * n_others) ** 2 / n_rows) / n_others.clip(min=1)
    is_indicator = (shifts**2 > (1 - 1e-6) * squares) & (n_rows > 2)
    squares = np.where(variances > 0, squares, 0)
    units = np.where(is_indicator, squares, np.maximum(variances, RARE_SHARE * squares))
    shortfalls = np.maximum(RARE_SHARE * squares - variances, 0)
    return np.sqrt(units), shortfalls / np.where(shortfalls > 0, RARE_SHARE * squares, 1)


def _neighbour_errors(
    X: Samples, scales: Array, known: ClassRanges | Array, workers: Workers
) -> Array:
    """Measure, on a sample of rows, how far three nearest neighbours differ in class or target."""
    values = known.of_each_row()[:, 0] if isinstance(known, ClassRanges) else known
    if X.shape[1] > MOST_DIMENSIONS:
        step = -(-X.shape[0] // MOST_DIMENSIONS)
        X, values = X[::step], values[::step]
    n_rows, kept = X.shape[0], np.flatnonzero(scales)
    scaled = (X if scales.all() else X[:, kept]) * scales[kept]
    scaled = scaled.tocsr() if sparse.issparse(scaled) else scaled
    asked = np.arange(0, n_rows, -(-n_rows // 600))
    skipped = own_rows(n_rows)[asked]
    _, nearest = search_neighbors(scaled, scaled[asked], min(3, n_rows - 1), skipped, workers)
    errors = np.abs(values[nearest] - values[asked, None])
    return (errors > 0 if isinstance(known, ClassRanges) else errors).sum(axis=1)


def _misorderings(X: Samples, scales: Array, known: KnownPairs) -> tuple[Array, Array]:
    """Return, for each pair, the share of the other kind's pairs that lie on its wrong side."""
    near, far = (
        np.concatenate([squares @ scales**2 for _, squares in squared_differences(X, pairs)])
        for pairs in known
    )
    nearer, farther = np.searchsorted(np.sort(far), near), np.searchsorted(np.sort(near), far)
    return nearer / len(far), 1 - farther / len(near)


def _is_plainly_better(
    X: Samples, scales: Array, rival: Array, known: Known, workers: Workers
) -> bool:
    """Say whether one scaling makes fewer errors than another, by more than the standard error."""
    if isinstance(known, KnownPairs):
        known = KnownPairs(*(pairs[:: 1 + len(pairs) // 1000] for pairs in known))
        errors = [_misorderings(X, each, known) for each in (rival, scales)]
        gains = [before - after for before, after in zip(*errors, strict=True)]
    else:
        gains = [np.subtract(*(_neighbour_errors(X, s, known, workers) for s in (rival, scales)))]
    return bool(gains[0].mean() > np.sqrt(sum(part.var() / len(part) for part in gains)))


def choose_prior(X: Samples, kind: str, known: Known | None, workers: Workers) -> Prior:
    """Return the prior of the given kind, or for "auto" the one that suits what is ``known``.

    Standardising suits mixed units, but among pixels or principal components it makes the faint
    ones as large as the rest. So "auto" keeps the given units where they are plainly better.
    Very many rare features in like units, such as words, always keep theirs.
    """
    variances = feature_variances(X)
    varies, (spreads, rarity) = variances > 0, feature_spreads(X, variances)
    diagonal = varies / np.where(varies, spreads, 1)
    isotropic = varies / np.sqrt(variances[varies].mean())
    has_mixed_units = np.quantile(spreads[varies], 0.1) < spreads.max() / 100
    if isinstance(known, KnownPairs) and has_mixed_units:
        known = None  # pairs cannot show what is lost in features that such units make invisible
    is_like_text = needs_low_rank(X) and not has_mixed_units and rarity[varies].mean() > 0.5
    if kind == "auto" and is_like_text:
        kind = "isotropic"
    elif kind == "auto" and known is not None:
        kind = "isotropic" if _is_plainly_better(X, isotropic, diagonal, known, workers) else kind
    kind, scales = (kind, isotropic) if kind == "isotropic" else ("diagonal", diagonal)
    return Prior(kind, scales, rarity * (spreads * scales) ** 2, float(rarity[varies].mean()))
