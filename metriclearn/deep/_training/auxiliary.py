"""This module lets auxiliary targets train the layers that they share with the embedding."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from metriclearn._typing import Array
from metriclearn.deep._auxiliary import Auxiliary, Target
from metriclearn.deep._towers import Tower


def last_layer(tower: Tower) -> nn.Module:
    """Return the layer whose input the heads share. It can drop what only they need."""
    body, projection = tower.encoder.body, tower.encoder.projection
    parts = [projection] if tower.config.kind in ("module", "pretrained") else [body, projection]
    linear = [each for part in parts for each in part.modules() if isinstance(each, nn.Linear)]
    return linear[-1] if linear else projection


@contextmanager
def inputs_of(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Collect what a layer is given in this thread."""
    seen: list[Tensor] = []
    thread = threading.get_ident()

    def note(_: nn.Module, inputs: tuple[Tensor]) -> None:
        if threading.get_ident() == thread:
            seen.append(inputs[0])

    with layer.register_forward_pre_hook(note):
        yield seen


class SharedFeatures(nn.Module):
    """This view of a network returns the input of one of its layers."""

    def __init__(self, network: nn.Module, layer: nn.Module) -> None:
        super().__init__()
        self.network, self.layer = network, layer

    def forward(self, batch: Any) -> Tensor:
        with inputs_of(self.layer) as seen:
            n_rows = len(self.network(batch))
        return seen[0][:n_rows]


def shared_features(tower: Tower) -> SharedFeatures:
    encoder = copy.copy(tower.encoder)
    encoder.mirror = False  # a target may tell an image from its flip
    return SharedFeatures(encoder, last_layer(tower))


class _TargetLoss(nn.Module):
    """This loss has a linear head, and is about 1 for the best constant prediction."""

    def __init__(self, target: Target, n_features: int) -> None:
        super().__init__()
        values, known = target.values, target.values[~np.isnan(target.values)]
        self.is_number = target.classes is None
        if self.is_number:
            values, biases, self.at_chance = (values - known.mean()) / known.std(), np.zeros(1), 0.5
        else:
            shares = np.bincount(known.astype(np.intp)) / len(known)
            # A rare class would otherwise make its few rows outweigh the embedding's loss.
            biases, self.at_chance = np.log(shares), max(0.5, float(-shares @ np.log(shares)))
        self.values = nn.Buffer(torch.tensor(values, dtype=torch.float32), persistent=False)
        self.weights = nn.Parameter(torch.zeros(len(biases), n_features))
        self.biases = nn.Parameter(torch.tensor(biases, dtype=torch.float32))

    def forward(self, features: Tensor, rows: Tensor) -> Tensor:
        is_known = ~(values := self.values[rows]).isnan()
        scores = functional.linear(features[is_known], self.weights, self.biases)
        if self.is_number:
            total = functional.huber_loss(scores[:, 0], values[is_known], reduction="sum")
        else:
            total = functional.cross_entropy(scores, values[is_known].long(), reduction="sum")
        # A target with many gaps counts less, and each of its rows the same.
        return total / (len(rows) * self.at_chance)


class AuxiliaryLoss(nn.Module):
    """This loss is the mean over the targets, whatever their units and their kinds."""

    def __init__(self, targets: list[Target], tower: Tower, weight: float) -> None:
        super().__init__()
        self._shared, self._weight = [last_layer(tower)], weight  # in a list, which torch ignores
        n_features = getattr(self.layer, "in_features", tower.config.n_components)
        self.unit = nn.Buffer(torch.zeros(()))
        self.terms = nn.ModuleList(_TargetLoss(target, n_features) for target in targets)

    @property
    def layer(self) -> nn.Module:
        return self._shared[0]

    def follow(self, loss: Tensor, embeddings: Tensor) -> None:
        """Take as unit the steepest slope that the embedding's loss has had."""
        (gradient,) = torch.autograd.grad(loss, embeddings, retain_graph=True)
        self.unit.copy_(self.unit.maximum(gradient.norm() * embeddings.detach().norm()))

    def forward(self, features: Tensor, rows: Array) -> Tensor:
        features = features - features.mean(dim=0)
        features = 3 * features * (features.square().sum(dim=1).mean() + 1e-12).rsqrt()
        positions = torch.from_numpy(rows).to(features.device)
        mean = torch.stack([term(features, positions) for term in self.terms]).mean()
        return self._weight * self.unit * mean


def auxiliary_loss(auxiliary: Auxiliary | None, tower: Tower) -> AuxiliaryLoss | None:
    """Return the loss of the targets that vary, or None if there is nothing to learn from."""
    if auxiliary is None or not auxiliary.weight:
        return None
    targets = [t for t in auxiliary.targets.values() if np.nanmin(t.values) < np.nanmax(t.values)]
    return AuxiliaryLoss(targets, tower, auxiliary.weight) if targets else None
