"""Labels, pairs or triplets, as batches to train on and as a held-out score."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from metriclearn._typing import Array
from metriclearn.constraints import pairs_from_labels
from metriclearn.deep.losses import ClassificationLoss, Loss
from metriclearn.deep.miners import closest_dissimilar
from metriclearn.deep.samplers import BalancedBatchSampler

Encode = Callable[[Array], Array]
TOO_FEW_TO_HOLD_OUT = (
    "There is too little data to hold out positives and negatives and train on the rest. "
    "Change validation_fraction, or set early_stopping=False."
)


class Criterion(nn.Module):
    """The loss, and the optional head that also classifies."""

    def __init__(self, loss: Loss, classifier: ClassificationLoss | None, weight: float) -> None:
        super().__init__()
        self.loss, self.classifier, self.weight = loss, classifier, weight


class HeldOut(NamedTuple):
    """Pairs of rows. If ``matched``, similar pair i is compared with dissimilar pair i alone."""

    similar: Array
    dissimilar: Array
    matched: bool = False

    def score(self, encode: Encode) -> float:
        """The chance that a similar pair is nearer than a dissimilar one."""
        rows, pairs = np.unique(np.vstack([self.similar, self.dissimilar]), return_inverse=True)
        first, second = encode(rows)[pairs.reshape(-1, 2).T]
        distances = np.linalg.norm(first - second, axis=1)
        if self.matched:
            return float(np.mean(np.less(*np.split(distances, 2))))
        return float(roc_auc_score(np.arange(len(distances)) >= len(self.similar), distances))


class Supervision(Protocol):
    rows: Array  # those that training uses
    n_batches: int  # in an epoch
    held_out: HeldOut | None

    def draw(self) -> Array: ...
    def loss(self, criterion: Criterion, encodings: Tensor, rows: Array) -> Tensor: ...
    def similar_pairs(self, most: int) -> Array: ...


def _held_out_rows(codes: Array, fraction: float, generator: np.random.Generator) -> Array:
    """Where classes are many, the model will meet new ones, so whole classes are held out."""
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


class Labels:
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
        self._generator, self.held_out = generator, None
        held = (
            _held_out_rows(codes, fraction, generator) if fraction else np.zeros(len(codes), bool)
        )
        self.rows = np.flatnonzero(~held)
        if fraction:
            if min(len(set(codes[held])), len(set(codes[~held]))) < 2:
                raise ValueError(TOO_FEW_TO_HOLD_OUT)
            pairs, same = pairs_from_labels(codes[held], 10_000, random_state=generator)
            pairs = np.flatnonzero(held)[pairs]
            self.held_out = HeldOut(pairs[same], pairs[~same])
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

    def loss(self, criterion: Criterion, encodings: Tensor, rows: Array) -> Tensor:
        labels = torch.from_numpy(self.codes[rows]).to(encodings.device)
        loss = criterion.loss(encodings, labels)
        if criterion.classifier is None:
            return loss
        return loss + criterion.weight * criterion.classifier(encodings, labels)

    def similar_pairs(self, most: int) -> Array:
        shuffled = self._generator.permutation(self.rows)
        grouped = shuffled[np.argsort(self.codes[shuffled], kind="stable")]
        pairs = np.column_stack([grouped[:-1], grouped[1:]])
        return self._generator.permutation(pairs[np.equal(*self.codes[pairs.T])])[:most]

    def rivals(self, encode: Encode, n_jobs: int | None) -> Array:
        return closest_dissimilar(encode(self.rows), self.codes[self.rows], n_jobs=n_jobs)


class _Urn:
    """Distinct constraints, drawn by weight. A weight of 2 is then exactly a repeat."""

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


class Pairs:
    """Half of each batch is similar, however rare that kind is."""

    def __init__(
        self,
        pairs: Array,
        same: Array,
        weights: Array,
        batch_size: int,
        fraction: float,
        generator: np.random.Generator,
    ) -> None:
        for name, kind in (("similar", same), ("dissimilar", ~same)):
            if not weights[kind].any():
                raise ValueError(f"No {name} pair has a positive weight, and training needs one.")
        self._urns = [
            _Urn(pairs[kind], weights[kind], fraction, generator) for kind in (same, ~same)
        ]
        kept = np.vstack([urn.listed for urn in self._urns])
        self._n_each, self.rows = max(1, batch_size // 4), np.unique(kept)
        self.n_batches = -(-len(kept) // (2 * self._n_each))
        self.held_out = HeldOut(self._urns[0].held, self._urns[1].held) if fraction else None
        self._n_similar = min(self._n_each, 2 * len(self._urns[0].listed))

    def draw(self) -> Array:
        return np.vstack([urn.draw(self._n_each) for urn in self._urns]).ravel()

    def loss(self, criterion: Criterion, encodings: Tensor, rows: Array) -> Tensor:
        same = torch.arange(len(rows) // 2, device=encodings.device) < self._n_similar
        return criterion.loss.on_pairs(encodings[::2], encodings[1::2], same)

    def similar_pairs(self, most: int) -> Array:
        return self._urns[0].listed[:most]


class Triplets:
    def __init__(
        self,
        triplets: Array,
        weights: Array,
        batch_size: int,
        fraction: float,
        generator: np.random.Generator,
    ) -> None:
        self._urn, self._count = _Urn(triplets, weights, fraction, generator), batch_size // 3 or 1
        self.rows, held = np.unique(self._urn.listed), self._urn.held
        self.n_batches = -(-len(self._urn.listed) // self._count)
        self.held_out = HeldOut(held[:, :2], held[:, ::2], matched=True) if fraction else None

    def draw(self) -> Array:
        return self._urn.draw(self._count).ravel()

    def loss(self, criterion: Criterion, encodings: Tensor, rows: Array) -> Tensor:
        return criterion.loss.on_triplets(encodings[::3], encodings[1::3], encodings[2::3])

    def similar_pairs(self, most: int) -> Array:
        return self._urn.listed[:most, :2]
