"""The network for pictures."""

import torch
from torch import Tensor, nn


def _blur(size: int) -> Tensor:
    """A Gaussian blur along one side, as a matrix."""
    offsets = torch.arange(size) - torch.arange(size)[:, None]
    return torch.softmax(-0.5 * (offsets / 2.5) ** 2, dim=1)


class CNN(nn.Module):
    """Blocks of convolution, pooling and batch norm, for pictures with values from about 0 to 1.

    A batch is ``(n, *shape)``. It sees each picture both as it is and with its local
    contrast evened out, which removes most of the lighting. At least four blocks halve the picture
    to at most 4 × 4 places, which the output keeps apart. The last blocks have ``width`` channels.
    """

    def __init__(
        self, shape: tuple[int, int, int], n_components: int = 128, width: int = 64
    ) -> None:
        super().__init__()
        n_channels, height, breadth = shape
        layers: list[nn.Module] = []
        n_in, sides, block = 2 * n_channels, (height, breadth), 0
        while block < 4 or max(sides) > 4:
            n_out = max(min(8, width), width >> max(0, 2 - block))
            if block == 0 and max(sides) > 32:  # pooling at this size would take half of the time
                layers.append(nn.Conv2d(n_in, n_out, 5, stride=2, padding=2, bias=False))
            else:
                layers.append(nn.Conv2d(n_in, n_out, 3, padding=1, bias=False))
                layers += [nn.MaxPool2d(2, ceil_mode=True)] * (max(sides) > 2)
            layers += [nn.BatchNorm2d(n_out), nn.ReLU(inplace=True)]
            sides = (-(-sides[0] // 2), -(-sides[1] // 2)) if max(sides) > 2 else sides
            n_in, block = n_out, block + 1
        output = nn.Linear(n_in * sides[0] * sides[1], n_components, bias=False)
        self.layers = nn.Sequential(*layers, nn.Flatten(), output, nn.BatchNorm1d(n_components))
        self.down, self.across = nn.Buffer(_blur(height)), nn.Buffer(_blur(breadth).T)

    def _weigh_early_batches(self) -> None:
        """Running statistics would otherwise keep their initial values through a short fit."""
        norms = [
            layer for layer in self.layers if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
        ]
        momentum = max(0.1, 2 / (2 + int(norms[0].num_batches_tracked or 0)))
        for norm in norms:
            norm.momentum = momentum

    def forward(self, pictures: Tensor) -> Tensor:
        with torch.autocast(pictures.device.type, enabled=False):
            detail = pictures - self.down @ pictures @ self.across
            contrast = self.down @ detail.square() @ self.across
        floor = 0.02 * contrast.mean(dim=(1, 2, 3), keepdim=True) + 1e-6
        both = torch.cat([2 * pictures - 1, detail * torch.rsqrt(contrast + floor)], dim=1)
        if self.training:
            self._weigh_early_batches()
        return self.layers(both.contiguous(memory_format=torch.channels_last))
