"""The network for tables."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class _Linear(nn.Linear):
    """Follows its input's type. In float64, a row's result does not depend on its batch."""

    def forward(self, rows: Tensor) -> Tensor:
        return functional.linear(rows, self.weight.to(rows.dtype), self.bias.to(rows.dtype))


class MLP(nn.Module):
    """A linear map plus a perceptron of two hidden layers, for standardised rows.

    ``width=0`` leaves the linear map alone. ``noise`` is the deviation added to the rows in
    training. Its default grows with the features, since noise in many directions averages out.
    """

    def __init__(
        self, n_features: int, n_components: int = 128, width: int = 256, noise: float | None = None
    ) -> None:
        super().__init__()
        self.noise = min(0.6, 0.05 * n_features**0.5) if noise is None else noise
        self.direct = _Linear(n_features, n_components)
        self.hidden = None
        if width:
            self.hidden = nn.Sequential(
                _Linear(n_features, width),
                nn.ReLU(),
                _Linear(width, width),
                nn.ReLU(),
                _Linear(width, n_components),
            )

    @torch.no_grad()
    def start_from(self, rows: Tensor) -> None:
        """Start as the projection that best keeps the distances between these rows."""
        rows = rows.flatten(1).float()
        _, _, axes = torch.svd_lowrank(rows, min(self.direct.out_features + 16, *rows.shape))
        axes = axes[:, : self.direct.out_features]
        spread = nn.init.orthogonal_(torch.empty(self.direct.out_features, axes.shape[1]))
        weight = spread @ axes.T
        self.direct.weight.copy_(weight * (self.direct.weight.norm() / weight.norm()))

    def forward(self, rows: Tensor) -> Tensor:
        rows = rows.flatten(1)
        if self.training:
            rows = rows.float()
            rows = rows + self.noise * torch.randn_like(rows)
        outputs = self.direct(rows)
        return outputs if self.hidden is None else outputs + self.hidden(rows)
