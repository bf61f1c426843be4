"""This module holds the losses. Each takes a labelled batch, pairs or triplets."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from metriclearn._validation import check_number, check_option
from metriclearn.deep._precision import full_precision
from metriclearn.deep.miners import (
    MINING,
    count_triplets,
    label_codes,
    relations,
    squared_distances,
)


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of the masked values, or 0 if there are none."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def _soft_maximum(values: Tensor, mask: Tensor) -> Tensor:
    """Return ``log(1 + Σ exp(value))`` over the masked values of each row."""
    return functional.pad(values.where(mask, -torch.inf), (0, 1)).logsumexp(dim=1)


class Loss(nn.Module):
    """A loss compares embeddings in a matrix with one row for each anchor, and reduces it.

    A labelled batch compares every row with every other. Triplets give one row each. Pairs share
    a single row, so that losses which rank a positive against negatives also apply to them.
    A subclass needs only ``reduce``, and compares by squared distance unless it says otherwise.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.losses import Loss
    >>> class Pull(Loss):
    ...     def reduce(self, table, positive, negative, listed):
    ...         return table[positive].mean()
    >>> Pull()(torch.tensor([[0.0], [2.0], [4.0]]), torch.tensor([0, 0, 1]))
    tensor(4.)
    """

    @full_precision
    def compare(self, u: Tensor, v: Tensor) -> Tensor:
        """Compare each row of ``u`` with the same row of ``v``.

        Parameters
        ----------
        u, v : Tensor of shape (m, n_components)
            The embeddings to compare.

        Returns
        -------
        Tensor of shape (m,)
            The loss's own measure: a squared distance, a cosine or the log-odds of a match.
        """
        return (u - v).square().sum(dim=-1)

    @full_precision
    def compare_all(self, embeddings: Tensor) -> Tensor:
        """Compare every row with every row, by the measure of ``compare``.

        Parameters
        ----------
        embeddings : Tensor of shape (n, n_components)
            One embedding for each sample of the batch.

        Returns
        -------
        Tensor of shape (n, n)
            The matrix of comparisons.
        """
        return squared_distances(embeddings)

    def reduce(self, table: Tensor, positive: Tensor, negative: Tensor, listed: bool) -> Tensor:
        """Compute the loss of a matrix of comparisons.

        Parameters
        ----------
        table : Tensor of shape (n_anchors, n_others)
            The comparisons of each anchor.
        positive, negative : Tensor of bool, of shape (n_anchors, n_others)
            Which entries are positive pairs and which are negative pairs.
        listed : bool
            Whether the user listed these pairs or triplets, so that none is to be mined away.

        Returns
        -------
        Tensor
            The loss, as a scalar.
        """
        raise NotImplementedError

    @full_precision
    def forward(self, embeddings: Tensor, labels: Any) -> Tensor:
        """Compute the loss of a labelled batch.

        Parameters
        ----------
        embeddings : Tensor of shape (n, n_components)
            One embedding for each sample of the batch.
        labels : Tensor or array-like of shape (n,)
            The class of each sample, as a number or a string.

        Returns
        -------
        Tensor
            The loss, as a scalar.
        """
        labels = label_codes(labels).to(embeddings.device)
        if embeddings.ndim != 2 or labels.shape != embeddings.shape[:1]:
            raise ValueError(
                "embeddings must be a table with one row for each label, but the shapes are "
                f"{tuple(embeddings.shape)} and {tuple(labels.shape)}."
            )
        return self.reduce(self.compare_all(embeddings), *relations(labels), listed=False)

    @full_precision
    def on_pairs(self, u: Tensor, v: Tensor, same: Tensor) -> Tensor:
        """Compute the loss of the pairs formed by matching rows.

        Parameters
        ----------
        u, v : Tensor of shape (m, n_components)
            The two embeddings of each pair.
        same : Tensor of shape (m,)
            True or 1 where a pair is similar.

        Returns
        -------
        Tensor
            The loss, as a scalar.
        """
        positive = (torch.as_tensor(same, device=u.device) == 1)[None]
        return self.reduce(self.compare(u, v)[None], positive, ~positive, listed=True)

    @full_precision
    def on_triplets(self, anchors: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
        """Compute the loss of the triplets formed by matching rows.

        Parameters
        ----------
        anchors, positives, negatives : Tensor of shape (m, n_components)
            The three embeddings of each triplet.

        Returns
        -------
        Tensor
            The loss, as a scalar.
        """
        table = torch.stack([self.compare(anchors, rows) for rows in (positives, negatives)], dim=1)
        positive = torch.tensor([True, False], device=table.device).expand_as(table)
        return self.reduce(table, positive, ~positive, listed=True)


class TripletLoss(Loss):
    """The triplet loss asks each negative to be a margin farther than each positive.

    It is the mean of ``‖a - p‖² - ‖a - n‖² + margin`` over the mined triplets where that is
    positive. Triplets that the user lists are not mined.

    Parameters
    ----------
    margin : float, default=0.2
        How much farther than the positive a negative must be, in squared distance.
    mining : {"semi-hard", "hard", "all"}, default="semi-hard"
        Which triplets of a labelled batch count. "semi-hard" keeps those whose negative is
        farther than the positive. "hard" keeps each anchor's farthest positive with its nearest
        negative.

    References
    ----------
    Schroff, Kalenichenko and Philbin (2015). FaceNet: A Unified Embedding for Face Recognition and
    Clustering. CVPR.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.losses import TripletLoss
    >>> embeddings = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]])
    >>> TripletLoss(mining="all")(embeddings, torch.tensor([0, 0, 1]))
    tensor(1.2000)
    """

    def __init__(self, margin: float = 0.2, mining: str = "semi-hard") -> None:
        super().__init__()
        check_number("margin", margin)
        check_option("mining", mining, MINING)
        self.margin, self.mining = margin, mining

    def reduce(self, table: Tensor, positive: Tensor, negative: Tensor, listed: bool) -> Tensor:
        mining = "all" if listed else self.mining
        counts, n_triplets = count_triplets(table, positive, negative, mining, self.margin)
        total = counts.flatten() @ table.flatten() + self.margin * n_triplets
        return total / n_triplets.clamp(min=1)


class ContrastiveLoss(Loss):
    """The contrastive loss pulls positives together, and pushes negatives a margin apart.

    With d the distance, it is the mean of d² over the positives, plus the mean of
    ``(margin - d)²`` over the negatives that are nearer than the margin.

    Parameters
    ----------
    margin : float, default=1.0
        The distance beyond which a negative costs nothing.

    References
    ----------
    Hadsell, Chopra and LeCun (2006). Dimensionality Reduction by Learning an Invariant Mapping.
    CVPR.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.losses import ContrastiveLoss
    >>> embeddings = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]])
    >>> ContrastiveLoss()(embeddings, torch.tensor([0, 0, 1]))
    tensor(3.0000)
    """

    def __init__(self, margin: float = 1.0) -> None:
        super().__init__()
        check_number("margin", margin)
        self.margin = margin

    def reduce(self, table: Tensor, positive: Tensor, negative: Tensor, listed: bool) -> Tensor:
        shortfall = self.margin - table.clamp(min=1e-12).sqrt()  # the root has no slope at 0
        return _mean(table, positive) + _mean(shortfall.square(), negative & (shortfall > 0))


class _CosineSimilarityLoss(Loss):
    """This base class compares embeddings by their cosine."""

    def __init__(self, margin: float) -> None:
        super().__init__()
        check_number("margin", margin, allow_low=True)
        self.margin = margin

    @full_precision
    def compare(self, u: Tensor, v: Tensor) -> Tensor:
        return (functional.normalize(u, dim=-1) * functional.normalize(v, dim=-1)).sum(dim=-1)

    @full_precision
    def compare_all(self, embeddings: Tensor) -> Tensor:
        directions = functional.normalize(embeddings, dim=1)
        return directions @ directions.T


class CosineLoss(_CosineSimilarityLoss):
    """The cosine loss pulls the positives' cosines to 1, and the negatives' below a margin.

    It is the mean of ``1 - cos`` over the positives, plus the mean of ``cos - margin`` over the
    negatives where that is positive.

    Parameters
    ----------
    margin : float, default=0.3
        The cosine below which a negative costs nothing.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.losses import CosineLoss
    >>> embeddings = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]])
    >>> CosineLoss()(embeddings, torch.tensor([0, 0, 1]))
    tensor(1.7000)
    """

    def __init__(self, margin: float = 0.3) -> None:
        super().__init__(margin)

    def reduce(self, table: Tensor, positive: Tensor, negative: Tensor, listed: bool) -> Tensor:
        excess = table - self.margin
        return _mean(1 - table, positive) + _mean(excess, negative & (excess > 0))


class MultiSimilarityLoss(_CosineSimilarityLoss):
    """The multi-similarity loss is a soft maximum of how far the cosines violate a margin.

    It is the mean over anchors of::

        log(1 + Σ_positives exp(-alpha (cos - margin))) / alpha
            + log(1 + Σ_negatives exp(beta (cos - margin))) / beta

    Parameters
    ----------
    margin : float, default=0.5
        The cosine that positives should exceed and negatives should stay below.
    alpha : float, default=2.0
        The sharpness of the maximum over the positives.
    beta : float, default=40.0
        The sharpness of the maximum over the negatives.

    References
    ----------
    Wang, Han, Huang, Dong and Scott (2019). Multi-Similarity Loss with General Pair Weighting for
    Deep Metric Learning. CVPR.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.losses import MultiSimilarityLoss
    >>> embeddings = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]])
    >>> MultiSimilarityLoss()(embeddings, torch.tensor([0, 0, 1]))
    tensor(0.7711)
    """

    def __init__(self, margin: float = 0.5, alpha: float = 2.0, beta: float = 40.0) -> None:
        super().__init__(margin)
        check_number("alpha", alpha)
        check_number("beta", beta)
        self.alpha, self.beta = alpha, beta

    def reduce(self, table: Tensor, positive: Tensor, negative: Tensor, listed: bool) -> Tensor:
        excess = table - self.margin
        pull = _soft_maximum(-self.alpha * excess, positive).mean() / self.alpha
        return pull + _soft_maximum(self.beta * excess, negative).mean() / self.beta


class SupConLoss(_CosineSimilarityLoss):
    """The supervised contrastive loss is the cross-entropy of picking an anchor's positives.

    An anchor's loss is the mean over its positives of ``-log softmax(cos / temperature)``, among
    all its comparisons.

    Parameters
    ----------
    margin : float, default=0.0
        The amount that is first taken off the positives' cosines.
    temperature : float, default=0.1
        The divisor of the cosines. A lower one gives more weight to the hardest negatives.

    References
    ----------
    Khosla et al. (2020). Supervised Contrastive Learning. NeurIPS.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.losses import SupConLoss
    >>> embeddings = torch.tensor([[1.0, 0.0], [0.0, 1.0], [1.0, 0.0]])
    >>> SupConLoss()(embeddings, torch.tensor([0, 0, 1]))
    tensor(5.3466)
    """

    def __init__(self, margin: float = 0.0, temperature: float = 0.1) -> None:
        super().__init__(margin)
        check_number("temperature", temperature)
        self.temperature = temperature

    def reduce(self, table: Tensor, positive: Tensor, negative: Tensor, listed: bool) -> Tensor:
        logits = (table - self.margin * positive) / self.temperature
        log_total = logits.where(positive | negative, -1e30).logsumexp(dim=1)
        n_positives = positive.sum(dim=1)
        mean_positive = logits.where(positive, 0).sum(dim=1) / n_positives.clamp(min=1)
        return _mean(log_total - mean_positive, n_positives > 0)


class VerificationLoss(Loss):
    """The verification loss trains a logistic head to tell matching pairs from others.

    It is the binary cross-entropy of ``σ(Σ wₖ φₖ + b)``, in which both kinds of pair weigh the
    same. The loss holds w and b, so give its parameters to the optimiser. :meth:`compare` scores
    stored embeddings, as the log-odds that they match.

    Parameters
    ----------
    n_components : int
        The length of an embedding.
    kind : {"logistic", "chi2"}, default="logistic"
        The features φ. They are ``|u - v|`` for "logistic", or ``(u - v)² / (u + v)`` for "chi2",
        which needs embeddings that are not negative.

    Attributes
    ----------
    weight : Parameter of shape (n_components,)
        The weights w.
    bias : Parameter
        The intercept b.

    References
    ----------
    Koch, Zemel and Salakhutdinov (2015). Siamese Neural Networks for One-shot Image Recognition.
    ICML Deep Learning Workshop.

    Taigman, Yang, Ranzato and Wolf (2014). DeepFace: Closing the Gap to Human-Level Performance
    in Face Verification. CVPR.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.losses import VerificationLoss
    >>> embeddings = torch.eye(2)
    >>> VerificationLoss(2).compare(embeddings[:1], embeddings) > 0
    tensor([ True, False])
    """

    def __init__(self, n_components: int, kind: str = "logistic") -> None:
        super().__init__()
        check_option("kind", kind, ("logistic", "chi2"))
        self.kind = kind
        # At this start, unit embeddings match if equal, and do not if unrelated.
        steepness = (12 if kind == "logistic" else 24) / n_components**0.5
        self.weight = nn.Parameter(torch.full((n_components,), -steepness))
        self.bias = nn.Parameter(torch.tensor(8.0))

    @full_precision
    def compare(self, u: Tensor, v: Tensor) -> Tensor:
        features = (u - v).abs() if self.kind == "logistic" else (u - v).square() / (u + v + 1e-9)
        return features @ self.weight.to(features.dtype) + self.bias

    @full_precision
    def compare_all(self, embeddings: Tensor) -> Tensor:
        # Small blocks of one triangle stay in the cache.
        n_rows, upper = len(embeddings), []
        for start in range(0, n_rows, 16):
            block = self.compare(embeddings[start : start + 16, None], embeddings[start:])
            upper.append(functional.pad(block, (start, 0)))
        table = torch.cat(upper).triu()
        return table + table.triu(1).T

    def reduce(self, table: Tensor, positive: Tensor, negative: Tensor, listed: bool) -> Tensor:
        pull, push = functional.softplus(-table), functional.softplus(table)
        return (_mean(pull, positive) + _mean(push, negative)) / 2


class ClassificationLoss(nn.Module):
    """The classification loss is the cross-entropy of the cosines to one direction per class.

    The loss holds the directions, so give its parameters to the optimiser.

    Parameters
    ----------
    n_components : int
        The length of an embedding.
    n_classes : int
        The number of classes.
    scale : float, default=16.0
        The factor that turns cosines into logits.

    Attributes
    ----------
    directions : Parameter of shape (n_classes, n_components)
        The learned direction of each class.

    References
    ----------
    Wang, Xiang, Cheng and Yuille (2017). NormFace: L2 Hypersphere Embedding for Face
    Verification. ACM Multimedia.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.losses import ClassificationLoss
    >>> ClassificationLoss(2, n_classes=4)(torch.zeros(1, 2), torch.tensor([3])).detach()
    tensor(1.3863)
    """

    def __init__(self, n_components: int, n_classes: int, scale: float = 16.0) -> None:
        super().__init__()
        self.directions = nn.Parameter(0.02 * torch.randn(n_classes, n_components))
        self.scale = scale

    @full_precision
    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss of a labelled batch.

        Parameters
        ----------
        embeddings : Tensor of shape (n, n_components)
            One embedding for each sample of the batch.
        labels : Tensor of shape (n,)
            The class of each sample, as a number from 0 to ``n_classes - 1``.

        Returns
        -------
        Tensor
            The loss, as a scalar.
        """
        if not isinstance(labels, Tensor) and np.asarray(labels).dtype.kind not in "iu":
            raise ValueError(
                "Each class has its own weights, so labels must be the same numbers from 0 to "
                "n_classes - 1 in every batch. Encode them once, as with LabelEncoder."
            )
        labels = torch.as_tensor(labels).to(embeddings.device).long()
        # A shorter embedding is a nested one, and meets the first numbers of each direction.
        directions = self.directions[:, : embeddings.shape[1]].to(embeddings.dtype)
        cosines = functional.normalize(embeddings) @ functional.normalize(directions).T
        return self._reduce(cosines, labels)

    def _reduce(self, cosines: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.scale * cosines, labels)


class ArcFaceLoss(ClassificationLoss):
    """The ArcFace loss classifies by cosine, after adding a margin to the true class's angle.

    With θ the angle to a class's direction, it is the cross-entropy of ``scale * cos θ``, in which
    the true class has ``cos(θ + margin)``. Past an angle of π, where the cosine would rise again,
    it has ``cos θ - margin * sin(margin)``. Give the loss's parameters to the optimiser.

    Parameters
    ----------
    n_components : int
        The length of an embedding.
    n_classes : int
        The number of classes.
    margin : float, default=0.5
        The added angle, in radians.
    scale : float, default=16.0
        The factor that turns cosines into logits. The paper takes 64, for tens of thousands of
        classes.

    Attributes
    ----------
    directions : Parameter of shape (n_classes, n_components)
        The learned direction of each class.

    References
    ----------
    Deng, Guo, Xue and Zafeiriou (2019). ArcFace: Additive Angular Margin Loss for Deep Face
    Recognition. CVPR.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.losses import ArcFaceLoss
    >>> ArcFaceLoss(2, n_classes=4)(torch.zeros(1, 2), torch.tensor([3])).detach()
    tensor(8.7696)
    """

    def __init__(
        self, n_components: int, n_classes: int, margin: float = 0.5, scale: float = 16.0
    ) -> None:
        super().__init__(n_components, n_classes, scale)
        check_number("margin, in radians,", margin, high=math.pi / 2, allow_low=True)
        check_number("scale", scale)
        self.margin = margin

    def _reduce(self, cosines: Tensor, labels: Tensor) -> Tensor:
        own, margin = cosines.gather(1, labels[:, None]), self.margin
        sines = (1 - own.square()).clamp(min=1e-12).sqrt()  # the root has no slope at 0
        widened = own * math.cos(margin) - sines * math.sin(margin)
        widened = widened.where(own >= -math.cos(margin), own - margin * math.sin(margin))
        return super()._reduce(cosines.scatter(1, labels[:, None], widened), labels)


class ProxyAnchorLoss(ClassificationLoss):
    """The Proxy-Anchor loss makes a learned proxy of each class the anchor for a whole batch.

    With cos the cosine between a proxy and a sample, it is the sum of two means::

        log(1 + Σ_own samples exp(-scale (cos - margin)))    over the proxies of the batch's classes
        log(1 + Σ_other samples exp(scale (cos + margin)))   over all the proxies

    Give the loss's parameters to the optimiser.

    Parameters
    ----------
    n_components : int
        The length of an embedding.
    n_classes : int
        The number of classes.
    margin : float, default=0.1
        The cosine that a class's samples should exceed. Others should stay below its negative.
    scale : float, default=32.0
        The sharpness of the soft maxima.

    Attributes
    ----------
    directions : Parameter of shape (n_classes, n_components)
        The proxy of each class.

    References
    ----------
    Kim, Kim, Cho and Kwak (2020). Proxy Anchor Loss for Deep Metric Learning. CVPR.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.losses import ProxyAnchorLoss
    >>> ProxyAnchorLoss(2, n_classes=4)(torch.zeros(1, 2), torch.tensor([3])).detach()
    tensor(5.6699)
    """

    def __init__(
        self, n_components: int, n_classes: int, margin: float = 0.1, scale: float = 32.0
    ) -> None:
        super().__init__(n_components, n_classes, scale)
        check_number("margin", margin, allow_low=True)
        check_number("scale", scale)
        self.margin = margin

    def _reduce(self, cosines: Tensor, labels: Tensor) -> Tensor:
        own = functional.one_hot(labels, cosines.shape[1]).bool().T
        pull = _soft_maximum(self.scale * (self.margin - cosines.T), own)
        push = _soft_maximum(self.scale * (self.margin + cosines.T), ~own)
        return _mean(pull, own.any(dim=1)) + push.mean()
