"""This module holds the network for text."""

from torch import Tensor, nn
from torch.nn import functional


class TextNetwork(nn.Module):
    """This network embeds a text as a weighted sum of learned vectors, one for each term.

    Parameters
    ----------
    n_terms : int
        The size of the vocabulary.
    n_components : int, default=128
        The length of the output.
    width : int, default=128
        The length of a term's vector.
    dropout : float, default=0.5
        The share of the terms that training hides.

    References
    ----------
    Joulin, Grave, Bojanowski and Mikolov (2017). Bag of Tricks for Efficient Text Classification.
    EACL.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.networks import TextNetwork
    >>> batch = torch.tensor([4, 7, 7]), torch.tensor([0, 2]), torch.ones(3)
    >>> TextNetwork(10, n_components=16)(batch).shape
    torch.Size([2, 16])
    """

    def __init__(
        self, n_terms: int, n_components: int = 128, width: int = 128, dropout: float = 0.5
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.vectors = nn.EmbeddingBag(n_terms, width, mode="sum")
        nn.init.normal_(self.vectors.weight, std=0.05)
        self.output = nn.Linear(width, n_components)
        nn.init.orthogonal_(self.output.weight)
        nn.init.normal_(self.output.bias, std=0.001)

    def forward(self, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        """Run the network on a batch.

        Parameters
        ----------
        batch : tuple of Tensor
            The terms of all the texts, the offset at which each text starts, and the terms'
            weights, as for ``torch.nn.EmbeddingBag``.

        Returns
        -------
        Tensor of shape (n, n_components)
            The output for each sample.
        """
        terms, offsets, weights = batch
        weights = functional.dropout(weights, self.dropout, self.training)
        return self.output(self.vectors(terms, offsets, weights))
