"""This module mines the triplets and negatives that still violate the margin."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from metriclearn._threads import start_workers
from metriclearn._typing import Array
from metriclearn._validation import check_count, check_option, encode_labels, read_labels
from metriclearn.constraints import group_by_class
from metriclearn.deep._precision import full_precision
from metriclearn.distances import check_operands, search_neighbors

MINING = ("all", "semi-hard", "hard")
# Up to this many positives for an anchor, a pass over the table for each beats a binary search.
FEW_POSITIVES = 12


@full_precision
def squared_distances(embeddings: Tensor) -> Tensor:
    """Compute the squared distance between every two rows.

    Parameters
    ----------
    embeddings : Tensor of shape (n, n_components)
        One embedding for each sample of the batch.

    Returns
    -------
    Tensor of shape (n, n)
        The squared Euclidean distances.
    """
    centred = embeddings - embeddings.detach().mean(dim=0)
    norms = centred.square().sum(dim=1)
    return torch.addmm(norms[:, None] + norms, centred, centred.T, alpha=-2)


def label_codes(labels: Any) -> Tensor:
    """Number the classes of a batch, unless its labels are a tensor already.

    Parameters
    ----------
    labels : Tensor or array-like of shape (n,)
        The class of each sample, as a number or a string.

    Returns
    -------
    Tensor of shape (n,)
        Numbers that are equal where the labels are.
    """
    return labels if isinstance(labels, Tensor) else torch.from_numpy(read_labels(labels)[1])


def relations(labels: Any) -> tuple[Tensor, Tensor]:
    """Mark the positive and the negative pairs of a batch. No row is its own positive.

    Parameters
    ----------
    labels : Tensor or array-like of shape (n,)
        The class of each sample.

    Returns
    -------
    positive, negative : Tensor of bool, of shape (n, n)
        The pairs of the same class, and those of different classes.
    """
    labels = label_codes(labels)
    negative = labels[:, None] != labels
    return (~negative).fill_diagonal_(False), negative


def _hardest(distances: Tensor, positive: Tensor, negative: Tensor) -> tuple[Tensor, ...]:
    anchors = torch.nonzero(positive.any(dim=1) & negative.any(dim=1))[:, 0]
    farthest = distances.where(positive, -torch.inf).argmax(dim=1)
    nearest = distances.where(negative, torch.inf).argmin(dim=1)
    return anchors, farthest[anchors], nearest[anchors]


@torch.no_grad()
@full_precision
def mine_triplets(
    embeddings: Tensor, labels: Any, mining: str = "semi-hard", margin: float = 0.2
) -> Tensor:
    """List the triplets of a batch that violate the margin, in squared distance.

    :class:`~metriclearn.deep.losses.TripletLoss` sums over the same triplets without listing them.

    Parameters
    ----------
    embeddings : Tensor of shape (n, n_components)
        One embedding for each sample of the batch.
    labels : Tensor or array-like of shape (n,)
        The class of each sample.
    mining : {"all", "semi-hard", "hard"}, default="semi-hard"
        Which to keep. "semi-hard" keeps those whose negative is farther than the positive. "hard"
        keeps each anchor's farthest positive with its nearest negative.
    margin : float, default=0.2
        How much farther than the positive a negative must be, in squared distance.

    Returns
    -------
    Tensor of shape (m, 3)
        Row indices: anchor, positive, negative.
    """
    check_option("mining", mining, MINING)
    labels = label_codes(labels).to(embeddings.device)
    distances, (positive, negative) = squared_distances(embeddings), relations(labels)
    if mining == "hard":
        a, p, n = _hardest(distances, positive, negative)
        return torch.stack([a, p, n], dim=1)[distances[a, n] < distances[a, p] + margin]
    found = []
    for pairs in positive.nonzero().split(max(1, 2**20 // len(labels))):
        a, p = pairs.T
        lead = distances[a] - distances[a, p, None]
        chosen = negative[a] & (lead < margin) & ((lead > 0) | (mining == "all"))
        pair, n = chosen.nonzero().T
        found.append(torch.column_stack([pairs[pair], n]))
    return torch.cat(found)


def _count_in_passes(
    sorted_positives: Tensor, to_negatives: Tensor, margin: float, is_semi_hard: bool
) -> tuple[Tensor, Tensor]:
    counts, as_positive = torch.zeros_like(to_negatives), torch.empty_like(sorted_positives)
    # Comparisons are vectorised only if they write floats.
    chosen, farther = torch.empty_like(counts), torch.empty_like(counts)
    for rank, to_positive in enumerate(sorted_positives.split(1, dim=1)):
        torch.lt(to_negatives, to_positive + margin, out=chosen)
        if is_semi_hard:
            chosen *= torch.gt(to_negatives, to_positive, out=farther)
        counts -= chosen
        as_positive[:, rank] = chosen.sum(dim=1)
    return counts, as_positive


def _count_by_search(
    sorted_positives: Tensor, to_negatives: Tensor, margin: float, is_semi_hard: bool
) -> tuple[Tensor, Tensor]:
    """Count by binary search, since each negative pairs with a run of the sorted positives."""
    n_anchors, most = sorted_positives.shape
    first = torch.searchsorted(sorted_positives, to_negatives - margin, right=True)
    ones = sorted_positives.new_ones(()).expand_as(to_negatives)
    opened = sorted_positives.new_zeros(n_anchors, most + 1).scatter_add_(1, first, ones)
    last: Tensor | int = most
    if is_semi_hard:
        last = torch.searchsorted(sorted_positives, to_negatives).clamp_(min=first)
        opened -= torch.zeros_like(opened).scatter_add_(1, last, ones)
    return first.sub_(last).to(sorted_positives.dtype), opened[:, :-1].cumsum(dim=1)


@torch.no_grad()
@full_precision
def count_triplets(
    distances: Tensor, positive: Tensor, negative: Tensor, mining: str, margin: float
) -> tuple[Tensor, Tensor]:
    """Count the mined triplets that each entry of a distance matrix takes part in.

    Time and memory follow the size of the matrix, not the number of triplets.

    Parameters
    ----------
    distances : Tensor of shape (n_anchors, n_others)
        The squared distances from each anchor.
    positive, negative : Tensor of bool, of shape (n_anchors, n_others)
        Which entries are positive pairs and which are negative pairs.
    mining : {"all", "semi-hard", "hard"}
        Which of the triplets that violate the margin count.
    margin : float
        How much farther than the positive a negative must be, in squared distance.

    Returns
    -------
    counts : Tensor of shape (n_anchors, n_others)
        The counts, with a plus sign for a positive and a minus sign for a negative.
    n_triplets : Tensor
        The number of mined triplets.
    """
    if mining == "hard":
        a, p, n = _hardest(distances, positive, negative)
        violated = (distances[a, n] < distances[a, p] + margin).to(distances.dtype)
        counts = torch.zeros_like(distances)
        counts[a, p], counts[a, n] = violated, -violated
        return counts, violated.sum()
    most = int(positive.sum(dim=1).max())
    descending, columns = distances.where(positive, -torch.inf).topk(most, dim=1)
    count = _count_in_passes if 0 < most <= FEW_POSITIVES else _count_by_search
    counts, as_positive = count(
        descending.flip(1), distances.where(negative, torch.inf), margin, mining == "semi-hard"
    )
    return counts.scatter_add_(1, columns.flip(1), as_positive), as_positive.sum()


def closest_dissimilar(
    embeddings: ArrayLike, labels: ArrayLike, n_neighbors: int = 8, *, n_jobs: int | None = None
) -> Array:
    """Find each row's hard negatives: its nearest rows of other classes in a whole data set.

    Parameters
    ----------
    embeddings : array-like of shape (n_samples, n_components)
        The embedding of each row.
    labels : array-like of shape (n_samples,)
        The class of each row.
    n_neighbors : int, default=8
        How many to find. Fewer are returned if some row has fewer rows of other classes.
    n_jobs : int, optional
        The number of threads for the search, which is exact.

    Returns
    -------
    ndarray of shape (n_samples, n_neighbors)
        Row indices, the nearest first.
    """
    check_count("n_neighbors", n_neighbors)
    points, _, _ = check_operands(embeddings, None, None)
    classes = group_by_class(encode_labels(labels, len(points))[1])
    points, k = points[classes.order], min(n_neighbors, len(points) - classes.sizes.max())
    with start_workers(n_jobs) as workers:
        _, nearest = search_neighbors(points, points, k, classes.of_each_row(), workers)
    return classes.order[nearest][np.argsort(classes.order)]
