"""This module holds the optimiser and its learning-rate schedule."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from metriclearn.deep._backbones import Backbone
from metriclearn.deep.losses import VerificationLoss
from metriclearn.deep.networks import CNN, MLP, SequenceNetwork, TextNetwork

# The learning rate and the weight decay, by the innermost of these modules that holds a weight.
DEFAULT_RATES: dict[type, tuple[float, float]] = {
    nn.Module: (1e-3, 0.01),
    CNN: (1e-2, 0.1),
    MLP: (2e-3, 0.1),
    SequenceNetwork: (3e-3, 0.1),
    TextNetwork: (1e-2, 0.1),
    VerificationLoss: (1e-2, 0.0),
    Backbone: (3e-5, 0.01),
}
WARM_UP = 0.05
TRAINED_WITH_MUON = (CNN,)
_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.99,
    "eps": 1e-8,
    "fused": True,
    "amsgrad": False,
    "maximize": False,
}


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Bring the singular values near 1, by Newton-Schulz steps on the smaller Gram matrix."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    product = torch.eye(len(gram), device=gram.device)
    for _ in range(4):
        step = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        step.diagonal().add_(3.4445)
        product, gram = step @ product, step @ gram @ step
    return product @ matrix


class Optimiser:
    """This optimiser applies AdamW, and Muon (Jordan et al., 2024) to the CNN's matrices.

    The learning rate rises briefly and then falls to zero. torch's optimiser classes are avoided:
    they spend seconds of a time budget on importing the compiler.
    """

    def __init__(self, model: nn.Module, learning_rate: float | None) -> None:
        owners: dict[nn.Parameter, type] = {}
        for module in model.modules():
            if module is model or type(module) in DEFAULT_RATES:
                kind: type = nn.Module if module is model else type(module)
                owners |= {weight: kind for weight in module.parameters() if weight.requires_grad}
        self._learning_rate, self.weights = learning_rate, list(owners)
        self._groups: dict[tuple[type, bool], list[int]] = {}
        for index, (weight, kind) in enumerate(owners.items()):
            self._groups.setdefault((kind, weight.ndim > 1), []).append(index)
        self.state = {
            "means": [torch.zeros_like(weight) for weight in owners],
            "squares": [torch.zeros_like(weight) for weight in owners],
            "counts": [weight.new_zeros(()) for weight in owners],
        }

    @torch.no_grad()
    def step(self, progress: float) -> None:
        """Update the weights. ``progress`` runs from 0 to 1 over the whole fit."""
        share = max(0.01, min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP)))
        for (kind, is_matrix), members in self._groups.items():
            rate, decay = DEFAULT_RATES[kind]
            if self._learning_rate is not None:
                relative = rate / DEFAULT_RATES[nn.Module][0] if kind is Backbone else 1
                rate = self._learning_rate * relative
            used = [index for index in members if self.weights[index].grad is not None]
            weights: list[Any] = [self.weights[index] for index in used]
            gradients = [weight.grad.to_dense() for weight in weights]
            means, squares, counts = ([part[i] for i in used] for part in self.state.values())
            if kind in TRAINED_WITH_MUON and is_matrix:
                for weight, gradient, mean in zip(weights, gradients, means, strict=True):
                    update = _orthogonalised(
                        gradient.lerp(mean.lerp_(gradient, 0.1), 0.9).flatten(1)
                    )
                    length = 0.2 * max(update.shape) ** 0.5  # gives it the size of Adam's update
                    weight.mul_(1 - share * rate * decay)
                    weight.sub_(update.reshape(weight.shape), alpha=share * rate * length)
            else:
                options: dict[str, Any] = {"lr": share * rate, "weight_decay": decay * is_matrix}
                adamw(weights, gradients, means, squares, [], counts, **options, **_ADAM)
        for weight in self.weights:
            weight.grad = None
