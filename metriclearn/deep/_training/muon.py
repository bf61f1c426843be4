"""This module holds the optimiser of the CNN's kernels."""

from typing import Any

import torch
from torch import Tensor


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


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024) steps along the orthogonalised momentum of each matrix.

    ``torch.optim.Muon`` refuses convolution kernels, and always computes in bfloat16, which takes
    over ten times as long on a processor with only AVX2.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 1e-2, "weight_decay": 0.0, "momentum": 0.9})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            rate, momentum = group["lr"], group["momentum"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                if not (state := self.state[weight]):
                    state["exp_avg"] = torch.zeros_like(weight)
                mean = state["exp_avg"].lerp_(weight.grad, 1 - momentum)
                update = _orthogonalised(weight.grad.lerp(mean, momentum).flatten(1))
                length = 0.2 * max(update.shape) ** 0.5  # gives it the size of Adam's update
                weight.mul_(1 - rate * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=rate * length)
