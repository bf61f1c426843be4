"""This module holds the network for sequences in which order and position matter."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class SequenceNetwork(nn.Module):
    """This network runs dilated convolutions over tokens, and reads them by position and pooled.

    Token 0 pads. Token 1 stands for any unknown token, and replaces some tokens in training.

    Parameters
    ----------
    n_tokens : int
        The size of the vocabulary, with tokens 0 and 1.
    n_positions : int
        How many positions have weights of their own. Later ones count through the pooling.
    n_components : int, default=128
        The length of the output.
    width : int, default=48
        The number of channels.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.networks import SequenceNetwork
    >>> SequenceNetwork(6, 4, n_components=16)(torch.tensor([[2, 3, 4], [5, 2, 0]])).shape
    torch.Size([2, 16])
    """

    def __init__(
        self, n_tokens: int, n_positions: int, n_components: int = 128, width: int = 48
    ) -> None:
        super().__init__()
        self.n_positions, self.masking = n_positions, 0.05
        self.tokens = nn.Embedding(n_tokens, width, padding_idx=0)
        # As products of shifted copies, these run several times faster than Conv1d on a CPU.
        self.convolutions = nn.ModuleList(nn.Linear(3 * width, width) for _ in range(3))
        self.summary = nn.Linear(width, 8)
        self.output = nn.Sequential(
            nn.Dropout(0.2), nn.Linear(8 * n_positions + 2 * width, n_components)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Run the network on a batch.

        Parameters
        ----------
        tokens : Tensor of int, of shape (n, length)
            The token numbers, padded at the end with 0.

        Returns
        -------
        Tensor of shape (n, n_components)
            The output for each sample.
        """
        present = (tokens != 0)[..., None].float()
        if self.training:
            hidden = torch.rand(tokens.shape, device=tokens.device) < self.masking
            tokens = tokens.masked_fill(hidden & (tokens != 0), 1)
        # Padding stays at zero, so that an embedding does not depend on the rest of its batch.
        states = self.tokens(tokens) * present
        for step, convolution in zip((1, 2, 4), self.convolutions, strict=True):
            padded = functional.pad(states, (0, 0, step, step))
            window = torch.cat([padded[:, : -2 * step], states, padded[:, 2 * step :]], dim=2)
            states = states.addcmul(convolution(window).relu(), present)
        by_position = (self.summary(states) * present)[:, : self.n_positions]
        by_position = functional.pad(
            by_position, (0, 0, 0, self.n_positions - by_position.shape[1])
        )
        mean = states.sum(dim=1) / present.sum(dim=1).clamp(min=1)
        return self.output(
            torch.cat([by_position.flatten(1), mean, states.max(dim=1).values.relu()], 1)
        )
