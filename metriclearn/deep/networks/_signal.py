"""This module holds the network for time series."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from metriclearn.deep.networks._batch_norm import weigh_early_batches


class SignalNetwork(nn.Module):
    """This one-dimensional convolutional network embeds standardised time series.

    Blocks of convolution, batch norm and pooling halve the signal until a typical one has at most
    8 steps left. A linear layer reads their mean and their maximum. One more input channel holds
    the time, so that it can matter when something happens.

    Parameters
    ----------
    n_channels : int
        The number of values at each time step.
    length : int
        The typical number of time steps, which sets the depth. Signals may have any length.
    n_components : int, default=128
        The length of the output.
    width : int, default=64
        The number of channels in the last blocks.
    noise : float, default=0.1
        The standard deviation of the noise added to the signals in training.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.networks import SignalNetwork
    >>> SignalNetwork(3, 1000, n_components=16)(torch.randn(2, 1000, 3)).shape
    torch.Size([2, 16])
    """

    def __init__(
        self,
        n_channels: int,
        length: int,
        n_components: int = 128,
        width: int = 64,
        noise: float = 0.1,
    ) -> None:
        super().__init__()
        self.noise, self.n_halvings = noise, max(0, math.ceil(math.log2(length / 8)))
        self.blocks, n_in = nn.ModuleList(), n_channels + 1
        n_blocks = max(3, self.n_halvings)
        for block in range(n_blocks):
            # Long signals start narrow, where the time goes.
            n_out = max(min(width, 2 * n_channels), width >> min(2, max(0, n_blocks - 3 - block)))
            convolution = nn.Conv1d(n_in, n_out, 5, padding=2, bias=False)
            self.blocks.append(nn.Sequential(convolution, nn.BatchNorm1d(n_out), nn.ReLU()))
            n_in = n_out
        self.output = nn.Sequential(
            nn.Linear(2 * n_in, n_components, bias=False), nn.BatchNorm1d(n_components)
        )

    def forward(self, signals: Tensor) -> Tensor:
        """Run the network on a batch.

        Parameters
        ----------
        signals : Tensor of shape (n, time, channels)
            The standardised signals, padded at the end with NaN.

        Returns
        -------
        Tensor of shape (n, n_components)
            The output for each sample.
        """
        states = signals.transpose(1, 2)
        present = (~states[:, :1].isnan()).to(states.dtype)
        if self.training:
            weigh_early_batches(self)
            states = states + self.noise * torch.randn_like(states)
        time = (2 * present.cumsum(dim=2) - 1) / present.sum(dim=2, keepdim=True) - 1
        # Padding stays at zero, so that an embedding does not depend on the rest of its batch.
        states = torch.cat([states, time], dim=1).where(present > 0, 0)
        for number, block in enumerate(self.blocks):
            states = block(states) * present
            if number < self.n_halvings:
                states = functional.max_pool1d(states, 2, ceil_mode=True)
                present = present[..., ::2]
        mean = states.sum(dim=2) / present.sum(dim=2)
        return self.output(torch.cat([mean, states.amax(dim=2)], dim=1))
