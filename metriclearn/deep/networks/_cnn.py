"""This module holds the network for images."""

import torch
from torch import Tensor, nn

from metriclearn.deep.networks._batch_norm import weigh_early_batches


def _blur(size: int) -> Tensor:
    """Return the matrix that applies a Gaussian blur along one side."""
    offsets = torch.arange(size) - torch.arange(size)[:, None]
    return torch.softmax(-0.5 * (offsets / 2.5) ** 2, dim=1)


class CNN(nn.Module):
    """This convolutional network embeds images whose values run from about 0 to 1.

    It sees each image both as it is and after local contrast normalisation, which removes most of
    the lighting. At least four blocks of convolution, pooling and batch norm halve the image to a
    map of at most 4 × 4, which a linear layer reads whole.

    Parameters
    ----------
    shape : tuple of (channels, height, width)
        The shape of one image.
    n_components : int, default=128
        The length of the output.
    width : int, default=64
        The number of channels in the last blocks.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep.networks import CNN
    >>> CNN((1, 28, 28), n_components=16)(torch.rand(2, 1, 28, 28)).shape
    torch.Size([2, 16])
    """

    def __init__(
        self, shape: tuple[int, int, int], n_components: int = 128, width: int = 64
    ) -> None:
        super().__init__()
        n_channels, height, image_width = shape
        layers: list[nn.Module] = []
        n_in, sides, block = 2 * n_channels, (height, image_width), 0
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
        self.down, self.across = nn.Buffer(_blur(height)), nn.Buffer(_blur(image_width).T)

    def forward(self, images: Tensor) -> Tensor:
        """Run the network on a batch.

        Parameters
        ----------
        images : Tensor of shape (n, channels, height, width)
            The images, with values from about 0 to 1.

        Returns
        -------
        Tensor of shape (n, n_components)
            The output for each sample.
        """
        with torch.autocast(images.device.type, enabled=False):
            detail = images - self.down @ images @ self.across
            contrast = self.down @ detail.square() @ self.across
        epsilon = 0.02 * contrast.mean(dim=(1, 2, 3), keepdim=True) + 1e-6
        both = torch.cat([2 * images - 1, detail * torch.rsqrt(contrast + epsilon)], dim=1)
        if self.training:
            weigh_early_batches(self)
        return self.layers(both.contiguous(memory_format=torch.channels_last))
