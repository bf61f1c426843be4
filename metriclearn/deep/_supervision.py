"""This module turns labels, pairs or triplets into training batches and a validation score."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from scipy import sparse
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from metriclearn._typing import Array
from metriclearn.constraints import pairs_from_labels
from metriclearn.deep.losses import ClassificationLoss, Loss
from metriclearn.deep.miners import closest_dissimilar
from metriclearn.deep.samplers import BalancedBatchSampler
from metriclearn.metrics import precision_at_1

Embed = Callable[[Array], Array]
TOO_FEW_TO_HOLD_OUT = (
    "There is too little data to hold out positives and negatives and train on the rest. "
    "Change validation_fraction, or set early_stopping=False."
)


class Criterion(nn.Module):
    """The criterion holds the loss and the optional classification head."""

    def __init__(self, loss: Loss, classifier: ClassificationLoss | None, weight: float) -> None:
        super().__init__()
        self.loss, self.classifier, self.weight = loss, classifier, weight


class ValidationPairs(NamedTuple):
    """These pairs of rows are held out from training, to score each epoch.

    If ``matched``, similar pair i is compared with dissimilar pair i alone.
    """

    similar: Array
    dissimilar: Array
    matched: bool = False

    def score(self, embed: Embed) -> float:
        """Return the chance that a similar pair is nearer than a dissimilar one."""
        rows, pairs = np.unique(np.vstack([self.similar, self.dissimilar]), return_inverse=True)
        first, second = embed(rows)[pairs.reshape(-1, 2).T]
        distances = np.linalg.norm(first - second, axis=1)
        if self.matched:
            return float(np.mean(np.less(*np.split(distances, 2))))
        return float(roc_auc_score(np.arange(len(distances)) >= len(self.similar), distances))


class Supervision(Protocol):
    """A supervision draws the rows of each batch, and computes the loss of their embeddings."""

    rows: Array  # those that training uses
    n_batches: int  # in an epoch
    validation: ValidationPairs | None

    def draw(self) -> Array: ...
    def loss(self, criterion: Criterion, embeddings: Tensor, rows: Array) -> Tensor: ...
    def similar_pairs(self, limit: int) -> Array: ...


def _validation_rows(codes: Array, fraction: float, generator: np.random.Generator) -> Array:
    """Mark the rows to hold out: whole classes where classes are many, or else part of each."""
    sizes = np.bincount(codes)
    # Numbered by first appearance, so that the names of the classes do not matter.
    usable = codes[np.sort(np.unique(codes, return_index=True)[1])]
    usable = usable[sizes[usable] > 1]
    if len(usable) >= 20 and len(usable) > np.median(sizes[usable]):
        n_held = max(2, round(fraction * len(usable)))
        return np.isin(codes, generator.choice(usable, n_held, replace=False))
    held = np.zeros(len(codes), bool)
    for label in usable[sizes[usable] >= 4]:
        n_held = np.clip(round(fraction * sizes[label]), 2, sizes[label] - 2)
        held[generator.choice(np.flatnonzero(codes == label), n_held, replace=False)] = True
    return held


class LabelSupervision:
    """This supervision draws class-balanced batches from labelled rows."""

    def __init__(
        self,
        codes: Array,
        batch_size: int,
        n_per_class: int,
        fraction: float,
        generator: np.random.Generator,
        domains: Array | None = None,
    ) -> None:
        _, first_rows, codes = np.unique(codes, return_index=True, return_inverse=True)
        self.codes = codes = first_rows.argsort().argsort()[codes]
        self._generator, self.validation = generator, None
        held = (
            _validation_rows(codes, fraction, generator) if fraction else np.zeros(len(codes), bool)
        )
        self.rows = np.flatnonzero(~held)
        if fraction:
            if min(len(set(codes[held])), len(set(codes[~held]))) < 2:
                raise ValueError(TOO_FEW_TO_HOLD_OUT)
            pairs, same = pairs_from_labels(codes[held], 10_000, random_state=generator)
            pairs = np.flatnonzero(held)[pairs]
            self.validation = ValidationPairs(pairs[same], pairs[~same])
        self.sampler = BalancedBatchSampler(
            codes[self.rows],
            batch_size,
            n_per_class,
            domains=None if domains is None else domains[self.rows],
            random_state=generator,
        )
        self.n_batches = len(self.sampler)

    def draw(self) -> Array:
        return self.rows[self.sampler.draw()]

    def loss(self, criterion: Criterion, embeddings: Tensor, rows: Array) -> Tensor:
        labels = torch.from_numpy(self.codes[rows]).to(embeddings.device)
        loss = criterion.loss(embeddings, labels)
        if criterion.classifier is None:
            return loss
        return loss + criterion.weight * criterion.classifier(embeddings, labels)

    def similar_pairs(self, limit: int) -> Array:
        shuffled = self._generator.permutation(self.rows)
        grouped = shuffled[np.argsort(self.codes[shuffled], kind="stable")]
        pairs = np.column_stack([grouped[:-1], grouped[1:]])
        return self._generator.permutation(pairs[np.equal(*self.codes[pairs.T])])[:limit]

    def tells_classes_apart(self, embed: Embed) -> bool:
        """Return whether nearest neighbours share a class nearer to always than to by chance."""
        rows = np.unique(self.similar_pairs(256))
        if len(set(codes := self.codes[rows])) < 2:
            return False
        chance = np.square(np.bincount(codes) / len(codes)).sum()
        return bool(precision_at_1(embed(rows), codes) > (1 + chance) / 2)

    def hard_negatives(self, embed: Embed, n_jobs: int | None) -> Array:
        return closest_dissimilar(embed(self.rows), self.codes[self.rows], n_jobs=n_jobs)


class _ConstraintSampler:
    """This sampler draws pairs or triplets by weight, so that a weight of 2 is exactly a repeat."""

    def __init__(
        self, listed: Array, weights: Array, fraction: float, generator: np.random.Generator
    ) -> None:
        listed, copies = np.unique(listed[weights > 0], axis=0, return_inverse=True)
        weights = np.bincount(copies.ravel(), weights[weights > 0])
        n_held = max(1, round(fraction * len(listed))) if fraction else 0
        if n_held >= len(listed):
            raise ValueError(TOO_FEW_TO_HOLD_OUT)
        held, kept = np.split(generator.permutation(len(listed)), [n_held])
        self.held, self.listed, self._generator = listed[held], listed[kept], generator
        self._ends = np.cumsum(weights[kept])

    def draw(self, count: int) -> Array:
        count = min(count, 2 * len(self.listed))
        marks = (np.arange(count) + self._generator.random(count)) * (self._ends[-1] / count)
        return self.listed[np.searchsorted(self._ends, marks).clip(max=len(self.listed) - 1)]


class PairSupervision:
    """This supervision fills half of each batch with similar pairs, however rare they are."""

    def __init__(
        self,
        pairs: Array,
        same: Array,
        weights: Array,
        batch_size: int,
        fraction: float,
        generator: np.random.Generator,
    ) -> None:
        if not weights[same].any():
            raise ValueError("No similar pair has a positive weight, and training needs one.")
        self._similar = _ConstraintSampler(pairs[same], weights[same], fraction, generator)
        self._dissimilar = _ConstraintSampler(pairs[~same], weights[~same], fraction, generator)
        kept = np.vstack([self._similar.listed, self._dissimilar.listed])
        self._n_each, self.rows = max(1, batch_size // 4), np.unique(kept)
        self.n_batches = -(-len(kept) // (2 * self._n_each))
        held = ValidationPairs(self._similar.held, self._dissimilar.held)
        self.validation = held if fraction else None
        self._n_similar = min(self._n_each, 2 * len(self._similar.listed))

    def draw(self) -> Array:
        return np.append(self._similar.draw(self._n_each), self._dissimilar.draw(self._n_each))

    def loss(self, criterion: Criterion, embeddings: Tensor, rows: Array) -> Tensor:
        same = torch.arange(len(rows) // 2, device=embeddings.device) < self._n_similar
        return criterion.loss.on_pairs(embeddings[::2], embeddings[1::2], same)

    def similar_pairs(self, limit: int) -> Array:
        return self._similar.listed[:limit]


class MatchSupervision:
    """This supervision has only similar pairs, and takes the rest of a batch as their negatives.

    Two rows that match, or that share a match, are never negatives of each other.
    """

    def __init__(
        self,
        pairs: Array,
        weights: Array,
        n_rows: int,
        batch_size: int,
        fraction: float,
        generator: np.random.Generator,
    ) -> None:
        def graph(edges: Array) -> sparse.csr_array:
            links = sparse.csr_array((np.ones(len(edges), bool), edges.T), (n_rows, n_rows))
            return links + links.T + sparse.eye_array(n_rows, dtype=bool)

        self._sampler = _ConstraintSampler(pairs, weights, fraction, generator)
        listed, held = self._sampler.listed, self._sampler.held
        self._known, self._trained = graph(pairs[weights > 0]), graph(listed)
        self._generator, self.rows = (
            generator,
            np.setdiff1d(range(n_rows), np.setdiff1d(held, listed)),
        )
        # A quarter of a batch is left for rows drawn from all of X, which need not be in a pair.
        self._n_pairs = max(1, 3 * batch_size // 8)
        self._n_others = max(1, batch_size - 2 * self._n_pairs)
        self.n_batches = -(-len(listed) // self._n_pairs)
        anchors = generator.choice((held if fraction else listed).ravel(), 2000)
        others = generator.integers(n_rows, size=len(anchors))
        is_negative = (self._known[anchors] * self._known[others]).sum(axis=1) == 0
        if not is_negative.any():
            raise ValueError(
                "The similar pairs link all rows of X, so none is left as a negative. Add other "
                "rows to X, or dissimilar pairs."
            )
        negatives = np.column_stack([anchors, others])[is_negative]
        self.validation = ValidationPairs(held, negatives) if fraction else None

    def draw(self) -> Array:
        others = self._generator.choice(self.rows, self._n_others)
        return np.append(self._sampler.draw(self._n_pairs), others)

    def loss(self, criterion: Criterion, embeddings: Tensor, rows: Array) -> Tensor:
        matches = self._known[rows]
        positive = self._trained[rows][:, rows].toarray() & (rows[:, None] != rows)
        negative = ~(matches @ matches.T).toarray()
        masks = torch.from_numpy(np.stack([positive, negative])).to(embeddings.device)
        table = criterion.loss.compare_all(embeddings)
        return criterion.loss.reduce(table, masks[0], masks[1], listed=False)

    def similar_pairs(self, limit: int) -> Array:
        return self._sampler.listed[:limit]


class TripletSupervision:
    """This supervision draws batches from the listed triplets."""

    def __init__(
        self,
        triplets: Array,
        weights: Array,
        batch_size: int,
        fraction: float,
        generator: np.random.Generator,
    ) -> None:
        self._sampler = _ConstraintSampler(triplets, weights, fraction, generator)
        self._count = max(1, batch_size // 3)
        self.rows, held = np.unique(self._sampler.listed), self._sampler.held
        self.n_batches = -(-len(self._sampler.listed) // self._count)
        self.validation = (
            ValidationPairs(held[:, :2], held[:, ::2], matched=True) if fraction else None
        )

    def draw(self) -> Array:
        return self._sampler.draw(self._count).ravel()

    def loss(self, criterion: Criterion, embeddings: Tensor, rows: Array) -> Tensor:
        return criterion.loss.on_triplets(embeddings[::3], embeddings[1::3], embeddings[2::3])

    def similar_pairs(self, limit: int) -> Array:
        return self._sampler.listed[:limit, :2]
