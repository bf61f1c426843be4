"""This module holds the network for tables."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class _Linear(nn.Linear):
    """This linear layer computes in its input's dtype.

    In float64, a row's result does not depend on the rest of its batch.
    """

    def forward(self, rows: Tensor) -> Tensor:
        return functional.linear(rows, self.weight.to(rows.dtype), self.bias.to(rows.dtype))


class MLP(nn.Module):
    """This network adds a linear map to a perceptron of two hidden layers, for standardised rows.

    Parameters
    ----------
    n_features : int
        The number of columns.
    n_components : int, default=128
        The length of the output.
    width : int, default=256
        The number of units in each hidden layer. With 0, only the linear map remains.
    noise : float, optional
        The standard deviation of the noise added to the rows in training. The default is
        ``0.05 * sqrt(n_features)``, up to 0.6, since noise in many directions averages out.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.networks import MLP
    >>> MLP(10, n_components=16)(torch.randn(2, 10)).shape
    torch.Size([2, 16])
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
        """Initialise the linear map as the projection that best keeps the rows' distances.

        Parameters
        ----------
        rows : Tensor of shape (n, n_features)
            A sample of the training rows, centred.
        """
        rows = rows.flatten(1).float()
        _, _, axes = torch.svd_lowrank(rows, min(self.direct.out_features + 16, *rows.shape))
        axes = axes[:, : self.direct.out_features]
        spread = nn.init.orthogonal_(torch.empty(self.direct.out_features, axes.shape[1]))
        weight = spread @ axes.T
        self.direct.weight.copy_(weight * (self.direct.weight.norm() / weight.norm()))

    def forward(self, rows: Tensor) -> Tensor:
        """Run the network on a batch.

        Parameters
        ----------
        rows : Tensor of shape (n, n_features)
            The standardised rows.

        Returns
        -------
        Tensor of shape (n, n_components)
            The output for each sample.
        """
        rows = rows.flatten(1)
        if self.training:
            rows = rows.float()
            rows = rows + self.noise * torch.randn_like(rows)
        outputs = self.direct(rows)
        return outputs if self.hidden is None else outputs + self.hidden(rows)
