"""Prototypes, which each sum up some examples of a class by their mean and their principal axes."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from metriclearn._linalg import BLOCK_ENTRIES, squared_norms
from metriclearn._threads import row_blocks
from metriclearn._typing import Array

# A prototype is flat and a class may be curved, so examples are split up past either limit.
MOST_EXAMPLES, MOST_PER_DIMENSION = 64, 10


class Prototype(NamedTuple):
    """Along each of the orthonormal ``axes``, ``scatters`` has the examples' sum of squares."""

    mean: Array
    axes: Array
    scatters: Array
    size: int


def _summarise(examples: Array) -> Iterator[Prototype]:
    """Cut examples across their main axis until each part is small enough for a prototype."""
    parts = [examples]
    while parts:
        part = parts.pop()
        mean = part.mean(axis=0)
        sample = part[:: -(-len(part) // MOST_EXAMPLES)] - mean
        _, spreads, axes = np.linalg.svd(sample, full_matrices=False)
        shares = (spreads / (np.linalg.norm(spreads) or 1)) ** 2
        # The inverse of the squared shares' sum is the effective number of dimensions.
        if len(part) > MOST_EXAMPLES or len(part) * (shares @ shares) > MOST_PER_DIMENSION:
            order = np.argsort(positions := (part - mean) @ axes[0], kind="stable")
            # The bounds keep a few outliers from being cut off one at a time.
            least = 2 + len(part) // 16
            cut = np.clip(np.count_nonzero(positions < 0), least, len(part) - least)
            parts += [part[order[:cut]], part[order[cut:]]]
        else:
            rank = len(part) - 1
            yield Prototype(mean, axes[:rank], spreads[:rank] ** 2, len(part))


def prototypes_by_class(embeddings: Array, codes: Array) -> dict[int, list[Prototype]]:
    """Summarise the distinct examples of each class, in a way that their order does not change."""
    order = np.argsort(codes)
    present, starts = np.unique(codes[order], return_index=True)
    members = np.split(order, starts[1:])
    return {
        code: list(_summarise(np.unique(embeddings[rows], axis=0).astype(np.float64)))
        for code, rows in zip(present.tolist(), members, strict=True)
    }


class PrototypeTable(NamedTuple):
    """A table holds the prototypes of all the classes side by side, to compare many rows at once.

    A prototype stands for a Gaussian whose covariance is its scatter plus a ridge, scaled to a
    determinant of 1. The distance to it is the Mahalanobis distance.
    """

    classes: Array  # those that have a prototype
    class_starts: Array  # in the next four arrays
    means: Array  # less the origin
    mean_squares: Array
    factors: Array
    axis_starts: Array  # in the next two arrays
    axes: Array
    offsets: Array
    origin: Array

    @classmethod
    def of(cls, by_class: dict[int, list[Prototype]], alpha: float) -> Self:
        classes = np.array(sorted(by_class))
        prototypes = [each for code in classes for each in by_class[code]]
        counts = np.array([len(by_class[code]) for code in classes])
        class_starts, sizes = counts.cumsum() - counts, np.array([p.size for p in prototypes])
        means = np.array([each.mean for each in prototypes])
        means -= (origin := means.mean(axis=0))
        # An axis of zeros for each prototype leaves none without one.
        lengths, zeros = np.array([1 + len(each.axes) for each in prototypes]), 0 * means[:1]
        axes = np.vstack([part for each in prototypes for part in (zeros, each.axes)])
        scatters = np.concatenate([part for each in prototypes for part in ([0], each.scatters)])
        ridge = alpha * scatters.sum() / max(1, (sizes - 1).sum()) or 1.0
        axes *= np.sqrt(scatters / (scatters + ridge))[:, None]
        axis_starts = lengths.cumsum() - lengths
        volumes = np.exp(np.add.reduceat(np.log1p(scatters / ridge), axis_starts) / len(origin))
        # The mean of n examples is itself off, which adds 1/n to a new example's squared distance.
        class_sizes = np.add.reduceat(sizes, class_starts).repeat(counts)
        factors = volumes / (1 + 1 / class_sizes)
        offsets = np.einsum("ij,ij->i", axes, means.repeat(lengths, axis=0))
        of_prototypes = means, squared_norms(means), factors, axis_starts
        return cls(classes, class_starts, *of_prototypes, axes, offsets, origin)

    def log_distances(self, embeddings: Array) -> Iterator[Array]:
        """Yield, for blocks of rows, the log of the squared distance to each of ``classes``."""
        # Below this, a distance is rounding error.
        floor = 1e-12 * self.mean_squares.mean() or 1.0
        for block in row_blocks(len(embeddings), max(16, BLOCK_ENTRIES // len(self.axes))):
            rows = embeddings[block] - self.origin
            squares = squared_norms(rows)[:, None] - 2 * rows @ self.means.T + self.mean_squares
            along_axes = np.square(rows @ self.axes.T - self.offsets)
            squares -= np.add.reduceat(along_axes, self.axis_starts, axis=1)
            nearest = np.minimum.reduceat(squares * self.factors, self.class_starts, axis=1)
            yield np.log(nearest.clip(min=0) + floor)
