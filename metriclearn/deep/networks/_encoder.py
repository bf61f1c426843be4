"""This module turns any network's output into an embedding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Encoder(nn.Module):
    """An encoder runs a network, projects its output, and normalises the resulting embedding.

    Parameters
    ----------
    body : torch.nn.Module
        The network, which returns one tensor with a row for each sample.
    projection : torch.nn.Module, optional
        The layer from the network's flattened output to the embedding.
    normalize : bool, default=True
        Whether to scale each embedding to length 1.
    non_negative : bool, default=False
        Whether to apply a softplus first, as the "chi2" loss needs.
    mirror : bool, default=False
        Whether to average, outside training, over each image and its horizontal flip.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.networks import Encoder
    >>> Encoder(torch.nn.Identity())(torch.tensor([[3.0, 4.0]]))
    tensor([[0.6000, 0.8000]])
    """

    def __init__(
        self,
        body: nn.Module,
        projection: nn.Module | None = None,
        *,
        normalize: bool = True,
        non_negative: bool = False,
        mirror: bool = False,
    ) -> None:
        super().__init__()
        self.body, self.projection = body, projection or nn.Identity()
        self.normalize, self.non_negative, self.mirror = normalize, non_negative, mirror

    def forward(self, batch: Any) -> Tensor:
        """Embed a batch.

        Parameters
        ----------
        batch : Tensor or other object
            Whatever ``body`` takes.

        Returns
        -------
        Tensor of shape (n, n_components)
            The embeddings, in at least float32.
        """
        outputs = self.body(batch)
        if self.mirror and not self.training:
            outputs = (outputs + self.body(batch.flip(-1))) / 2
        outputs = self.projection(outputs.reshape(outputs.shape[0], -1))
        # Distances need more digits than mixed precision has.
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        if self.non_negative:
            outputs = functional.softplus(outputs, beta=4)
        return functional.normalize(outputs) if self.normalize else outputs
