"""Losses on encodings, each for a labelled batch, for pairs and for triplets."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from metriclearn._validation import check_number, check_option
from metriclearn.deep.miners import MINING, count_triplets, relations, squared_distances


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of the masked values, or 0 if there are none."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


class Loss(nn.Module):
    """Reduces a table of comparisons, in which each row belongs to one anchor.

    A labelled batch compares every row with every other. Triplets give one row each. Pairs share
    a single row, so that losses which rank a positive against negatives also apply to them.
    """

    def compare(self, u: Tensor, v: Tensor) -> Tensor:
        """Compare matching rows."""
        return (u - v).square().sum(dim=-1)

    def compare_all(self, encodings: Tensor) -> Tensor:
        """Compare every row with every row."""
        return squared_distances(encodings)

    def reduce(self, table: Tensor, positive: Tensor, negative: Tensor, listed: bool) -> Tensor:
        """The loss of a table. ``listed`` says that the user chose its entries."""
        raise NotImplementedError

    def forward(self, encodings: Tensor, labels: Tensor) -> Tensor:
        """The loss of encodings of shape (n, n_components) with labels of shape (n,)."""
        if encodings.ndim != 2 or labels.shape != encodings.shape[:1]:
            raise ValueError(
                "encodings must be a table with one row for each label, but the shapes are "
                f"{tuple(encodings.shape)} and {tuple(labels.shape)}."
            )
        return self.reduce(self.compare_all(encodings), *relations(labels), listed=False)

    def on_pairs(self, u: Tensor, v: Tensor, same: Tensor) -> Tensor:
        """The loss of matching rows, which are similar where ``same`` is True or 1."""
        positive = (same == 1)[None]
        return self.reduce(self.compare(u, v)[None], positive, ~positive, listed=True)

    def on_triplets(self, anchors: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
        """The loss of the triplets formed by matching rows."""
        table = torch.stack([self.compare(anchors, rows) for rows in (positives, negatives)], dim=1)
        positive = torch.tensor([True, False], device=table.device).expand_as(table)
        return self.reduce(table, positive, ~positive, listed=True)


class TripletLoss(Loss):
    """The mean of ``‖a - p‖² - ‖a - n‖² + margin`` over the mined triplets where it is positive.

    ``mining`` is as in :func:`~metriclearn.deep.miners.mine_triplets`, and applies to labelled
    batches. Listed triplets all count.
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
    """The mean of d² over positives, plus that of ``(margin - d)²`` over nearer negatives."""

    def __init__(self, margin: float = 1.0) -> None:
        super().__init__()
        check_number("margin", margin)
        self.margin = margin

    def reduce(self, table: Tensor, positive: Tensor, negative: Tensor, listed: bool) -> Tensor:
        shortfall = self.margin - table.clamp(min=1e-12).sqrt()  # the root has no slope at 0
        return _mean(table, positive) + _mean(shortfall.square(), negative & (shortfall > 0))


class _OnCosines(Loss):
    def __init__(self, margin: float) -> None:
        super().__init__()
        check_number("margin", margin, allow_low=True)
        self.margin = margin

    def compare(self, u: Tensor, v: Tensor) -> Tensor:
        return (functional.normalize(u, dim=-1) * functional.normalize(v, dim=-1)).sum(dim=-1)

    def compare_all(self, encodings: Tensor) -> Tensor:
        directions = functional.normalize(encodings, dim=1)
        return directions @ directions.T


class CosineLoss(_OnCosines):
    """The mean of ``1 - cos`` over positives, plus that of ``cos - margin`` where it is positive
    over negatives."""

    def __init__(self, margin: float = 0.3) -> None:
        super().__init__(margin)

    def reduce(self, table: Tensor, positive: Tensor, negative: Tensor, listed: bool) -> Tensor:
        excess = table - self.margin
        return _mean(1 - table, positive) + _mean(excess, negative & (excess > 0))


class MultiSimilarityLoss(_OnCosines):
    """Multi-similarity loss (Wang et al., 2019).

    It is the mean over anchors of::

        log(1 + Σ_positives exp(-alpha (cos - margin))) / alpha
            + log(1 + Σ_negatives exp(beta (cos - margin))) / beta
    """

    def __init__(self, margin: float = 0.5, alpha: float = 2.0, beta: float = 40.0) -> None:
        super().__init__(margin)
        check_number("alpha", alpha)
        check_number("beta", beta)
        self.alpha, self.beta = alpha, beta

    def reduce(self, table: Tensor, positive: Tensor, negative: Tensor, listed: bool) -> Tensor:
        def soft_maximum(values: Tensor, mask: Tensor, sharpness: float) -> Tensor:
            exponents = functional.pad((sharpness * values).where(mask, -torch.inf), (0, 1))
            return exponents.logsumexp(dim=1).mean() / sharpness

        excess = table - self.margin
        pull = soft_maximum(-excess, positive, self.alpha)
        return pull + soft_maximum(excess, negative, self.beta)


class SupConLoss(_OnCosines):
    """Supervised contrastive loss (Khosla et al., 2020).

    An anchor's loss is the mean over its positives of ``-log softmax(cos / temperature)``, among
    all its comparisons. ``margin`` is first taken off the positives' cosines.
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
    """Binary cross-entropy of ``σ(Σ wₖ φₖ + b)``, in which both kinds of pair weigh the same.

    φ is ``|u - v|`` for "logistic", or ``(u - v)² / (u + v)`` for "chi2", which needs encodings
    that are not negative. The loss holds w and b, so give its parameters to the optimiser.
    :meth:`compare` scores stored encodings, as the log-odds that they match.
    """

    def __init__(self, n_components: int, kind: str = "logistic") -> None:
        super().__init__()
        check_option("kind", kind, ("logistic", "chi2"))
        self.kind = kind
        # At this start, unit encodings match if equal, and do not if unrelated.
        steepness = (12 if kind == "logistic" else 24) / n_components**0.5
        self.weight = nn.Parameter(torch.full((n_components,), -steepness))
        self.bias = nn.Parameter(torch.tensor(8.0))

    def compare(self, u: Tensor, v: Tensor) -> Tensor:
        features = (u - v).abs() if self.kind == "logistic" else (u - v).square() / (u + v + 1e-9)
        return features @ self.weight.to(features.dtype) + self.bias

    def compare_all(self, encodings: Tensor) -> Tensor:
        # Small blocks of one triangle stay in the cache.
        n_rows, upper = len(encodings), []
        for start in range(0, n_rows, 16):
            block = self.compare(encodings[start : start + 16, None], encodings[start:])
            upper.append(functional.pad(block, (start, 0)))
        table = torch.cat(upper).triu()
        return table + table.triu(1).T

    def reduce(self, table: Tensor, positive: Tensor, negative: Tensor, listed: bool) -> Tensor:
        pull, push = functional.softplus(-table), functional.softplus(table)
        return (_mean(pull, positive) + _mean(push, negative)) / 2


class ClassificationLoss(nn.Module):
    """Cross-entropy of a head that scores each class by its cosine to a learned direction."""

    def __init__(self, n_components: int, n_classes: int, scale: float = 16.0) -> None:
        super().__init__()
        self.directions = nn.Parameter(0.02 * torch.randn(n_classes, n_components))
        self.scale = scale

    def forward(self, encodings: Tensor, labels: Tensor) -> Tensor:
        """Labels are class numbers from 0."""
        cosines = functional.normalize(encodings) @ functional.normalize(self.directions).T
        return functional.cross_entropy(self.scale * cosines, labels)
