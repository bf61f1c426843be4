"""This module turns labels, pairs or triplets into training batches, and those into a loss."""

from typing import Protocol

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from metriclearn._typing import Array
from metriclearn.deep._training.criterion import Criterion
from metriclearn.deep._training.validation import (
    TOO_FEW_TO_HOLD_OUT,
    Embed,
    HoldOut,
    Validation,
    ValidationPairs,
    hold_out_labelled,
)
from metriclearn.deep.losses import ClassificationLoss
from metriclearn.deep.miners import closest_dissimilar
from metriclearn.deep.samplers import BalancedBatchSampler
from metriclearn.validation import hold_out as hold_out_units, pair_units

ROWS_FOR_A_PROXY = 4


class Supervision(Protocol):
    """A supervision draws the rows of each batch, and computes the loss of their embeddings."""

    rows: Array  # those that training uses
    n_batches: int  # in an epoch
    validation: Validation | None
    split: str | None  # what it holds out: "rows" or "classes"

    def draw(self, generator: np.random.Generator) -> Array: ...
    def loss(self, criterion: Criterion, embeddings: Tensor, rows: Array) -> Tensor: ...
    def similar_pairs(self, limit: int) -> Array: ...


def by_first_appearance(codes: Array) -> Array:
    """Number the classes in the order in which they appear, so that their names do not matter."""
    _, first_rows, codes = np.unique(codes, return_index=True, return_inverse=True)
    return first_rows.argsort().argsort()[codes]


class LabelSupervision:
    """This supervision draws class-balanced batches. The loss gets ``labels`` as they are."""

    def __init__(
        self,
        labels: Array,
        batch_size: int,
        n_per_class: int,
        hold_out: HoldOut,
        generator: np.random.Generator,
        domains: Array | None = None,
    ) -> None:
        self.labels, self.codes = labels, (codes := by_first_appearance(labels))
        self._generator, self.rows = generator, np.arange(len(codes))
        self.split: str | None = None
        self.validation: Validation | None = None
        if hold_out.fraction:
            self.rows, self.split, self.validation = hold_out_labelled(codes, hold_out, generator)
        self.sampler = BalancedBatchSampler(
            codes[self.rows],
            batch_size,
            n_per_class,
            domains=None if domains is None else domains[self.rows],
            random_state=generator,
        )
        self.n_batches = len(self.sampler)

    def draw(self, generator: np.random.Generator) -> Array:
        self.sampler.generator = generator
        return self.rows[self.sampler.draw()]

    def loss(self, criterion: Criterion, embeddings: Tensor, rows: Array) -> Tensor:
        labels = torch.from_numpy(self.labels[rows]).to(embeddings.device)
        return criterion.on_labels(embeddings, labels)

    def similar_pairs(self, limit: int) -> Array:
        shuffled = self._generator.permutation(self.rows)
        grouped = shuffled[np.argsort(self.codes[shuffled], kind="stable")]
        pairs = np.column_stack([grouped[:-1], grouped[1:]])
        return self._generator.permutation(pairs[np.equal(*self.codes[pairs.T])])[:limit]

    def hard_negatives(self, embed: Embed, n_jobs: int | None) -> Array:
        return closest_dissimilar(embed(self.rows), self.codes[self.rows], n_jobs=n_jobs)

    @torch.no_grad()
    def start_proxies(self, loss: ClassificationLoss, embed: Embed) -> None:
        """Start each class's vector at its mean. Random ones would undo what a network knows."""
        rows = self.rows[np.argsort(self.labels[self.rows], kind="stable")]
        labels = self.labels[rows]
        rows = rows[np.arange(len(rows)) - np.searchsorted(labels, labels) < ROWS_FOR_A_PROXY]
        classes, starts = np.unique(self.labels[rows], return_index=True)
        means = torch.from_numpy(np.add.reduceat(embed(rows), starts))
        loss.directions[classes] = torch.nn.functional.normalize(means).to(loss.directions)


class _ConstraintSampler:
    """This sampler draws pairs or triplets by weight, so that a weight of 2 is exactly a repeat."""

    def __init__(
        self, listed: Array, weights: Array, hold_out: HoldOut, generator: np.random.Generator
    ) -> None:
        if hold_out.usable_rows is not None:
            usable = weights * np.isin(listed, hold_out.usable_rows).all(axis=1)
            weights = usable if usable.any() else weights  # training needs some of each kind
        listed, copies = np.unique(listed[weights > 0], axis=0, return_inverse=True)
        weights = np.bincount(copies.ravel(), weights[weights > 0])
        kept, held = generator.permutation(len(listed)), np.arange(0)
        if hold_out.fraction:
            # A constraint is repeated by one on copies of its rows, and a pair by its reverse.
            rows = listed if hold_out.copies is None else hold_out.copies[listed]
            kept, held = hold_out_units(pair_units(rows), hold_out.fraction, generator)
            if not len(held):
                raise ValueError(TOO_FEW_TO_HOLD_OUT)
        self.held, self.listed = listed[held], listed[kept]
        self._ends = np.cumsum(weights[kept])

    def draw(self, count: int, generator: np.random.Generator) -> Array:
        count = min(count, 2 * len(self.listed))
        marks = (np.arange(count) + generator.random(count)) * (self._ends[-1] / count)
        return self.listed[np.searchsorted(self._ends, marks).clip(max=len(self.listed) - 1)]


class PairSupervision:
    """This supervision fills half of each batch with similar pairs, however rare they are."""

    split: str | None = "rows"

    def __init__(
        self,
        pairs: Array,
        same: Array,
        weights: Array,
        batch_size: int,
        hold_out: HoldOut,
        generator: np.random.Generator,
    ) -> None:
        if not weights[same].any():
            raise ValueError("No similar pair has a positive weight, and training needs one.")
        self._similar = _ConstraintSampler(pairs[same], weights[same], hold_out, generator)
        self._dissimilar = _ConstraintSampler(pairs[~same], weights[~same], hold_out, generator)
        kept = np.vstack([self._similar.listed, self._dissimilar.listed])
        self._n_each, self.rows = max(1, batch_size // 4), np.unique(kept)
        self.n_batches = -(-len(kept) // (2 * self._n_each))
        held = ValidationPairs(self._similar.held, self._dissimilar.held)
        self.validation: Validation | None = held if hold_out.fraction else None
        self._n_similar = min(self._n_each, 2 * len(self._similar.listed))

    def draw(self, generator: np.random.Generator) -> Array:
        kinds = self._similar, self._dissimilar
        return np.concatenate([kind.draw(self._n_each, generator) for kind in kinds]).ravel()

    def loss(self, criterion: Criterion, embeddings: Tensor, rows: Array) -> Tensor:
        same = torch.arange(len(rows) // 2, device=embeddings.device) < self._n_similar
        return criterion.on_pairs(embeddings, same)

    def similar_pairs(self, limit: int) -> Array:
        return self._similar.listed[:limit]


class MatchSupervision:
    """This supervision has only similar pairs, and takes the rest of a batch as their negatives.

    Two rows that match, or that share a match, are never negatives of each other.
    """

    split: str | None = "rows"

    def __init__(
        self,
        pairs: Array,
        weights: Array,
        n_rows: int,
        batch_size: int,
        hold_out: HoldOut,
        generator: np.random.Generator,
    ) -> None:
        def graph(edges: Array) -> sparse.csr_array:
            links = sparse.csr_array((np.ones(len(edges), bool), edges.T), (n_rows, n_rows))
            return links + links.T + sparse.eye_array(n_rows, dtype=bool)

        fraction = hold_out.fraction
        self._sampler = _ConstraintSampler(pairs, weights, hold_out, generator)
        listed, held = self._sampler.listed, self._sampler.held
        self._known, self._trained = graph(pairs[weights > 0]), graph(listed)
        usable = np.arange(n_rows) if hold_out.usable_rows is None else hold_out.usable_rows
        self.rows = np.setdiff1d(usable, np.setdiff1d(held, listed))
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
        self.validation: Validation | None = ValidationPairs(held, negatives) if fraction else None

    def draw(self, generator: np.random.Generator) -> Array:
        others = generator.choice(self.rows, self._n_others)
        return np.append(self._sampler.draw(self._n_pairs, generator), others)

    def loss(self, criterion: Criterion, embeddings: Tensor, rows: Array) -> Tensor:
        matches = self._known[rows]
        positive = self._trained[rows][:, rows].toarray() & (rows[:, None] != rows)
        negative = ~(matches @ matches.T).toarray()
        masks = torch.from_numpy(np.stack([positive, negative])).to(embeddings.device)
        return criterion.on_masks(embeddings, masks[0], masks[1])

    def similar_pairs(self, limit: int) -> Array:
        return self._sampler.listed[:limit]


class TripletSupervision:
    """This supervision draws batches from the listed triplets."""

    split: str | None = "rows"

    def __init__(
        self,
        triplets: Array,
        weights: Array,
        batch_size: int,
        hold_out: HoldOut,
        generator: np.random.Generator,
    ) -> None:
        self._sampler = _ConstraintSampler(triplets, weights, hold_out, generator)
        self._count = max(1, batch_size // 3)
        self.rows, held = np.unique(self._sampler.listed), self._sampler.held
        self.n_batches = -(-len(self._sampler.listed) // self._count)
        self.validation: Validation | None = (
            ValidationPairs(held[:, :2], held[:, ::2], matched=True) if hold_out.fraction else None
        )

    def draw(self, generator: np.random.Generator) -> Array:
        return self._sampler.draw(self._count, generator).ravel()

    def loss(self, criterion: Criterion, embeddings: Tensor, rows: Array) -> Tensor:
        return criterion.on_triplets(embeddings)

    def similar_pairs(self, limit: int) -> Array:
        return self._sampler.listed[:limit, :2]
