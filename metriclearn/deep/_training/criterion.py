"""This module joins a loss, a miner and a classification head into what training minimises."""

from collections.abc import Callable, Iterator, Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from metriclearn.deep import losses
from metriclearn.deep.losses import ClassificationLoss, Loss, VerificationLoss

HEADS = ("logistic", "chi2")
LOSSES: dict[str, Callable[..., Loss]] = {
    "triplet": losses.TripletLoss,
    "contrastive": losses.ContrastiveLoss,
    "cosine": losses.CosineLoss,
    "multi_similarity": losses.MultiSimilarityLoss,
    "supcon": losses.SupConLoss,
}
# These learn a vector for each class.
PROXY_LOSSES: dict[str, Callable[..., ClassificationLoss]] = {
    "arcface": losses.ArcFaceLoss,
    "proxy_anchor": losses.ProxyAnchorLoss,
}


def takes_indices(loss: Any) -> bool:
    """Return whether a loss takes listed pairs or triplets as pytorch-metric-learning's do."""
    return "indices_tuple" in signature(getattr(loss, "forward", loss)).parameters


def has_class_weights(loss: Any) -> bool:
    if isinstance(loss, str):
        return loss in PROXY_LOSSES
    return isinstance(loss, nn.Module) and not isinstance(loss, Loss) and bool([*loss.parameters()])


def _as_indices(mined: Any) -> tuple[Tensor, ...]:
    indices = tuple(mined.T) if isinstance(mined, Tensor) and mined.ndim == 2 else mined
    if not isinstance(indices, Sequence) or len(indices) not in (3, 4):
        raise ValueError(
            "A miner must return triplets of shape (m, 3), (anchors, positives, negatives) or "
            f"(anchors, positives, anchors, negatives), not {mined!r:.80}."
        )
    return tuple(indices)


class Criterion(nn.Module):
    """The criterion scores a batch that has labels, pairs, triplets or masks of its pairs.

    ``loss`` is one of ours, or any function of embeddings and labels.
    """

    def __init__(
        self,
        loss: Any,
        classifier: ClassificationLoss | None,
        weight: float,
        miner: Any = None,
        dimensions: Sequence[int] = (),
        normalize: bool = True,
    ) -> None:
        super().__init__()
        self.loss, self.classifier, self.weight = loss, classifier, weight
        self.miner, self._dimensions, self._normalize = miner, dimensions, normalize

    def prefixes(self, embeddings: Tensor) -> Iterator[Tensor]:
        """Yield the embeddings, and their first numbers at each nested dimension."""
        yield embeddings
        has_fixed_width = isinstance(self.loss, VerificationLoss) or (
            has_class_weights(self.loss) and not isinstance(self.loss, ClassificationLoss)
        )
        for length in sorted(set(self._dimensions) - {embeddings.shape[1]}):
            prefix = embeddings[:, :length]
            prefix = functional.normalize(prefix) if self._normalize else prefix
            yield functional.pad(prefix, (0, (embeddings.shape[1] - length) * has_fixed_width))

    def _on_indices(
        self, embeddings: Tensor, labels: Tensor | None, indices: tuple[Tensor, ...]
    ) -> Tensor:
        if not isinstance(self.loss, Loss):
            return self.loss(embeddings, labels, indices_tuple=indices)
        table = self.loss.compare_all(embeddings)
        if len(indices) == 4:
            positive, negative = torch.zeros(2, *table.shape, dtype=torch.bool, device=table.device)
            positive[indices[:2]], negative[indices[2:]] = True, True
        elif len(indices[0]):
            table = table[indices[0][:, None], torch.stack(indices[1:], dim=1)]
            positive = torch.tensor([True, False], device=table.device).expand_as(table)
            negative = ~positive
        else:
            return 0 * table.sum()
        return self.loss.reduce(table, positive, negative, listed=True)

    def on_labels(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        if self.miner is None:
            loss = self.loss(embeddings, labels)
        else:
            mined = _as_indices(self.miner(embeddings.detach(), labels))
            loss = self._on_indices(embeddings, labels, mined)
        if self.classifier is None:
            return loss
        return loss + self.weight * self.classifier(embeddings, labels)

    def on_pairs(self, embeddings: Tensor, same: Tensor) -> Tensor:
        """Each two rows are a pair."""
        if isinstance(self.loss, Loss):
            return self.loss.on_pairs(embeddings[::2], embeddings[1::2], same)
        pairs = torch.arange(len(embeddings), device=embeddings.device).view(-1, 2)
        return self._on_indices(embeddings, None, (*pairs[same].T, *pairs[~same].T))

    def on_triplets(self, embeddings: Tensor) -> Tensor:
        """Each three rows are a triplet."""
        if isinstance(self.loss, Loss):
            return self.loss.on_triplets(embeddings[::3], embeddings[1::3], embeddings[2::3])
        triplets = torch.arange(len(embeddings), device=embeddings.device).view(-1, 3)
        return self._on_indices(embeddings, None, tuple(triplets.T))

    def on_masks(self, embeddings: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        if isinstance(self.loss, Loss):
            table = self.loss.compare_all(embeddings)
            return self.loss.reduce(table, positive, negative, listed=False)
        return self._on_indices(embeddings, None, (*positive.nonzero().T, *negative.nonzero().T))
