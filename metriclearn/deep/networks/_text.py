"""The network for text."""

from torch import Tensor, nn
from torch.nn import functional


class TextNetwork(nn.Module):
    """A weighted sum of learned vectors, one for each term of a text.

    A batch is ``(terms, offsets, weights)``, as for ``torch.nn.EmbeddingBag``. Training hides the
    share ``dropout`` of the terms.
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
        terms, offsets, weights = batch
        weights = functional.dropout(weights, self.dropout, self.training)
        return self.output(self.vectors(terms, offsets, weights))
