"""This module adapts batch norm to short fits."""

from torch import nn


def weigh_early_batches(network: nn.Module) -> None:
    """Raise batch norm's momentum at first, so that a short fit forgets the initial values."""
    norms = [
        layer for layer in network.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
    ]
    momentum = max(0.1, 2 / (2 + int(norms[0].num_batches_tracked or 0)))
    for norm in norms:
        norm.momentum = momentum
