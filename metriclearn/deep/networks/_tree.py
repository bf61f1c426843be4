"""This module holds the network for formulae and code."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# Vectors are stored this small, so that the optimiser's steps change them quickly.
VECTOR_SCALE = 0.3


def _unit_variance(states: Tensor) -> Tensor:
    return functional.rms_norm(states, states.shape[1:], eps=1e-4)


class TreeNetwork(nn.Module):
    """This recursive network computes the state of each node of a binary tree from its children's.

    With l and r for the children's states, a node's is ``a + b l + c r + d l r``, number by number,
    plus a small perceptron's output. Its symbol sets a, b, c and d. The product lets a state hold
    a formula's values at many points, so that equivalent formulae get one state. A linear layer
    reads the root's state and the sum of all states, which suits large trees such as programs.

    Parameters
    ----------
    n_symbols : int
        The size of the vocabulary.
    n_components : int, default=128
        The length of the output.
    width : int, default=96
        The length of a node's state.

    References
    ----------
    Allamanis, Chanthirasegaran, Kohli and Sutton (2017). Learning Continuous Semantic
    Representations of Symbolic Expressions. ICML.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.networks import TreeNetwork
    >>> nodes = torch.tensor([[1, 0, 0, 0, 0], [2, 0, 0, 0, 0], [0, 0, 1, 2, 0]])
    >>> TreeNetwork(3, n_components=16)((nodes, torch.tensor([[0, 2], [1, 0]]))).shape
    torch.Size([1, 16])
    """

    def __init__(self, n_symbols: int, n_components: int = 128, width: int = 96) -> None:
        super().__init__()
        self.vectors = nn.Embedding(n_symbols, width)
        nn.init.normal_(self.vectors.weight, std=VECTOR_SCALE)
        self.of_added = nn.Parameter(VECTOR_SCALE * torch.randn(width))
        self.coefficients = nn.Linear(width, 5 * width)
        self.mix, self.unmix = (nn.Linear(n * width, width, bias=False) for n in (2, 1))
        self.dropout, self.output = nn.Dropout(0.3), nn.Linear(2 * width, n_components)
        with torch.no_grad():  # a node starts near the mean of its children
            self.coefficients.bias[width : 3 * width] += 0.5
            self.unmix.weight *= 0.1

    def _combine(self, coefficients: Tensor, children: Tensor) -> Tensor:
        (a, b, c, d, bias), (left, right) = coefficients.chunk(5, dim=1), children.unbind(1)
        mixed = self.unmix((self.mix(children.flatten(1)) + bias).relu())
        return _unit_variance((a + mixed).addcmul(b, left).addcmul(c.addcmul(d, left), right))

    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        """Run the network on a batch.

        Parameters
        ----------
        batch : tuple of Tensor
            The nodes, of shape (n_nodes, 5), and the numbers of inner nodes and of leaves at each
            level, of shape (n_levels, 2). The deepest level comes first, and in a level the inner
            nodes. A node has its symbol, 1 if it was added to group many children, the places of
            its two children in the level below, counted from 1 with 0 for none, and its tree.

        Returns
        -------
        Tensor of shape (n_trees, n_components)
            The output for each tree.
        """
        nodes, levels = batch
        (n_inner, n_leaves), is_inner, owners = levels.T.tolist(), nodes[:, 2] > 0, nodes[:, 4]
        keys, kinds = (2 * nodes[:, 0] + nodes[:, 1]).unique(return_inverse=True)
        vectors = (self.vectors(keys // 2) + (keys % 2)[:, None] * self.of_added) / VECTOR_SCALE
        coefficients = functional.embedding(kinds[is_inner], self.coefficients(vectors))
        leaves = functional.embedding(kinds[~is_inner], _unit_variance(vectors))
        # A level reads only the one below, so time grows with the nodes however deep the trees are.
        below = absent = vectors.new_zeros(1, vectors.shape[1])
        states = []
        for own, places, own_leaves in zip(
            coefficients.split(n_inner),
            nodes[is_inner, 2:4].split(n_inner),
            leaves.split(n_leaves),
            strict=True,
        ):
            states += [self._combine(own, functional.embedding(places, below)), own_leaves]
            below = torch.cat([absent, *states[-2:]])
        roots = below[1:][owners[1 - len(below) :].argsort()]
        sums = torch.zeros_like(roots).index_add(0, owners, self.dropout(torch.cat(states)))
        return self.output(torch.cat([roots, sums * owners.bincount()[:, None] ** -0.5], dim=1))
