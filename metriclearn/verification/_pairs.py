"""Read pairs of samples, and split them into a training set and a calibration set."""

import sys
from typing import Any

import numpy as np
from scipy import sparse

from metriclearn._models import is_empty
from metriclearn._samples import as_numbers, count, keys_of
from metriclearn._typing import Array
from metriclearn._validation import make_generator, unwrap
from metriclearn.validation import Split, hold_out, hold_out_members, join_units, pair_units

# With fewer identities than this, the model will meet the same ones again.
FEWEST_IDENTITIES = 10
FEWEST_HELD_OUT = 5
LARGEST_PERSON_SHARE = 0.2


def _as_numbers(samples: list[Any]) -> Any:
    """Stack rows of numbers in an array, and leave strings, images and token lists as they are."""
    first = samples[0]
    if all(map(sparse.issparse, samples)):
        return sparse.vstack([sample.reshape(1, -1) for sample in samples], format="csr")
    if all(hasattr(sample, "to_frame") and hasattr(sample, "iloc") for sample in samples):
        return sys.modules["pandas"].DataFrame(samples)
    is_row = isinstance(first, list | tuple | np.ndarray) and as_numbers(first) is not None
    if is_row and all(np.shape(sample) == np.shape(first) for sample in samples):
        return np.array(samples)
    return samples


def _is_table(samples: Any) -> bool:
    return sparse.issparse(samples) or hasattr(samples, "columns")


def sides_of(pairs: Any) -> tuple[Any, Any]:
    """Return the first samples of the pairs, and the second samples."""
    if is_empty(pairs):
        return [], []
    if getattr(getattr(pairs, "columns", None), "nlevels", 1) == 2:
        pairs = [pairs[side] for side in pairs.columns.unique(level=0)]
    if isinstance(pairs, list | tuple) and len(pairs) == 2 and any(map(_is_table, pairs)):
        first, second = (side.tocsr() if sparse.issparse(side) else side for side in pairs)
        if count(first) != count(second):
            raise ValueError(f"The two sides have {count(first)} and {count(second)} rows.")
        return first, second
    if not isinstance(pairs, list | tuple):
        pairs = np.asarray(unwrap(pairs))
    if isinstance(pairs, np.ndarray) and pairs.dtype.kind in "biuf":
        if pairs.ndim < 3 or pairs.shape[1] != 2:
            raise ValueError(
                f"pairs must hold samples, in the shape (m, 2, ...), not {pairs.shape}. "
                "For row indices into X, pass X[indices]."
            )
        return pairs[:, 0], pairs[:, 1]
    is_listed = isinstance(pairs, list | tuple) or pairs.ndim > 0
    if not is_listed or any(
        not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2 for pair in pairs
    ):
        raise ValueError(
            "pairs must be a list or array of pairs of samples, of shape (m, 2, ...), or two "
            "frames or sparse matrices. For two arrays, pass np.stack([left, right], axis=1)."
        )
    first, second = (_as_numbers(unwrap([pair[side] for pair in pairs])) for side in (0, 1))
    return first, second


def stacked(first: Any, second: Any) -> Any:
    """Return the first side's samples followed by the second's, in the same kind of container."""
    if not (_is_table(first) or _is_table(second)):
        return _as_numbers([*first, *second])
    if sparse.issparse(first) and sparse.issparse(second):
        return sparse.vstack([first, second], format="csr")
    if type(first) is not type(second) or list(first.columns) != list(second.columns):
        raise ValueError("Both sides must be one kind of table, with the same columns in order.")
    if hasattr(first, "iloc"):
        return sys.modules["pandas"].concat([first, second], ignore_index=True)
    return sys.modules["polars"].concat([first, second], how="vertical_relaxed")


def number_samples(first: Any, second: Any) -> tuple[Array, Array]:
    """Number the distinct samples, and return the pairs as those numbers.

    The second result holds each distinct sample's row in ``stacked(first, second)``.
    """
    numbers: dict[Any, int] = {}
    both = zip(keys_of(first), keys_of(second), strict=True)
    pairs = np.array([[numbers.setdefault(key, len(numbers)) for key in pair] for pair in both])
    rows, sides = np.divmod(np.unique(pairs, return_index=True)[1], 2)
    return pairs, rows + sides * len(pairs)


def looks_like_classes(groups: Array, similar: Array) -> bool:
    """Say whether one linked group is so large that the groups must be classes, not people."""
    sizes = np.bincount(groups[np.unique(similar)])
    return bool(sizes.max() > LARGEST_PERSON_SHARE * sizes.sum())


def split_pairs(
    copies: Array, people: Array | None, same: Array, fraction: float, random_state: Any
) -> Split:
    """Hold out whole people if enough pairs remain on both sides, and else pairs of each kind.

    ``copies`` and ``people`` number the two samples of each pair, and who is in them.
    """
    generator = make_generator(random_state)

    def fewest(split: Split) -> int:
        return min(np.bincount(same[part], minlength=2).min() for part in split)

    if people is not None and len(np.unique(people[same])) >= FEWEST_IDENTITIES:
        members = join_units(people.ravel(), copies.ravel()).reshape(-1, 2)
        if fewest(split := hold_out_members(members, fraction, generator)) >= FEWEST_HELD_OUT:
            return split
    if not fewest(split := hold_out(pair_units(copies), fraction, generator, same)):
        raise ValueError("Training and calibrating need at least two distinct pairs of each kind.")
    return split
