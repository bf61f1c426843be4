"""Read pairs of samples, and split them into a training set and a calibration set."""

from hashlib import blake2b
from os import PathLike
from typing import Any

import numpy as np

from metriclearn._typing import Array
from metriclearn.constraints._classes import linked_groups

# With fewer identities than this, the model will meet the same ones again.
FEWEST_IDENTITIES = 10
FEWEST_HELD_OUT = 5
LARGEST_PERSON_SHARE = 0.2


def _as_numbers(samples: list[Any]) -> Any:
    """Stack rows of numbers in an array, and leave strings, images and token lists as they are."""
    first = samples[0]
    is_row = isinstance(first, list | tuple | np.ndarray) and np.asarray(first).dtype.kind in "biuf"
    if is_row and all(np.shape(sample) == np.shape(first) for sample in samples):
        return np.array(samples)
    return samples


def sides_of(pairs: Any) -> tuple[Any, Any]:
    """Return the first samples of the pairs, and the second samples."""
    if not isinstance(pairs, list | tuple):
        pairs = np.asarray(pairs)
    if isinstance(pairs, np.ndarray) and pairs.dtype.kind in "biuf":
        if pairs.ndim < 3 or pairs.shape[1] != 2 or len(pairs) == 0:
            raise ValueError(
                f"pairs must hold samples, in the shape (m, 2, ...), not {pairs.shape}. "
                "For row indices into X, pass X[indices]."
            )
        return pairs[:, 0], pairs[:, 1]
    is_listed = isinstance(pairs, list | tuple) or pairs.ndim > 0
    if not (is_listed and len(pairs)) or any(
        not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2 for pair in pairs
    ):
        raise ValueError("pairs must be a list or array of pairs of samples, of shape (m, 2, ...).")
    first, second = (_as_numbers([pair[side] for pair in pairs]) for side in (0, 1))
    return first, second


def take(samples: Any, rows: Array) -> Any:
    return samples[rows] if isinstance(samples, np.ndarray) else [samples[row] for row in rows]


def _key(sample: Any) -> Any:
    if isinstance(sample, str | PathLike):
        return sample
    values = np.asarray(sample)
    if values.dtype.kind not in "biuf":
        return repr(values.tolist())
    return values.shape, blake2b(values.tobytes(), digest_size=16).digest()


def distinct_samples(first: Any, second: Any) -> tuple[Any, Array]:
    """Return each distinct sample once, and the pairs as indices into those samples."""
    numbers: dict[Any, int] = {}
    samples: list[Any] = []
    indices = []
    for pair in zip(first, second, strict=True):
        for sample in pair:
            indices.append(numbers.setdefault(_key(sample), len(numbers)))
            if len(samples) < len(numbers):
                samples.append(sample)
    return _as_numbers(samples), np.reshape(indices, (-1, 2))


def looks_like_classes(groups: Array, similar: Array) -> bool:
    """Say whether one linked group is so large that the groups must be classes, not people."""
    sizes = np.bincount(groups[np.unique(similar)])
    return bool(sizes.max() > LARGEST_PERSON_SHARE * sizes.sum())


def hold_out_people(
    identities: Array, same: Array, fraction: float, generator: np.random.Generator
) -> tuple[Array, Array]:
    """Return masks of the pairs to train on and to calibrate on, which share no identity.

    ``identities`` has shape (m, 2). Pairs across the split are unused. If too few pairs would
    remain, the split is by pairs instead.
    """
    uses = np.bincount(identities.ravel())
    # Identities that dissimilar pairs link stay side by side, so that few pairs are cut.
    clusters = linked_groups(identities, len(uses))
    order = np.lexsort((generator.random(len(uses)), generator.random(len(uses))[clusters]))
    is_held = np.zeros(len(uses), bool)
    is_held[order] = np.cumsum(uses[order]) - uses[order] / 2 < fraction * uses.sum()
    fitted, held = is_held[identities].sum(axis=1) == 0, is_held[identities].sum(axis=1) == 2
    fewest = min(np.count_nonzero(part & kind) for part in (fitted, held) for kind in (same, ~same))
    if len(np.unique(identities[same])) >= FEWEST_IDENTITIES and fewest >= FEWEST_HELD_OUT:
        return fitted, held
    return hold_out_pairs(same, fraction, generator)


def hold_out_pairs(
    same: Array, fraction: float, generator: np.random.Generator
) -> tuple[Array, Array]:
    """Return masks of the pairs to train on and to calibrate on, by a stratified random split."""
    held = np.zeros(len(same), bool)
    for kind in map(np.flatnonzero, (same, ~same)):
        if len(kind) < 2:
            raise ValueError("Training and calibrating need at least two pairs of each kind.")
        n_held = np.clip(round(fraction * len(kind)), 1, len(kind) - 1)
        held[generator.choice(kind, n_held, replace=False)] = True
    return ~held, held
