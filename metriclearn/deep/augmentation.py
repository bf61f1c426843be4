"""This module changes training images at random, in ways that keep their class."""

import math
from dataclasses import KW_ONLY

import torch
from sklearn.base import BaseEstimator
from torch import Tensor
from torch.nn import functional

from metriclearn._validation import check_flag_or_auto, check_number
from metriclearn.base import estimator_parameters


def rotate_together(
    batches: tuple[Tensor, ...], vertical: int, horizontal: int, diagonal: int
) -> tuple[Tensor, ...]:
    """Reflect all batches in the chosen axes, which gives any of the square's eight symmetries."""
    axes = [2] * vertical + [3] * horizontal
    transposes = diagonal and all(images.shape[2] == images.shape[3] for images in batches)
    return tuple((images.flip(axes).mT if transposes else images.flip(axes)) for images in batches)


@estimator_parameters
class Augmentation(BaseEstimator):
    """An augmentation applies a random affine map and random lighting to each image of a batch.

    Call it on a tensor of shape (n, channels, height, width), or pass it as ``augment``. Each
    change is drawn uniformly, up to the given size, and 0 turns it off.

    Parameters
    ----------
    shift : float, default=0.06
        The largest translation, as a share of the side.
    rotation : float, default=8.0
        The largest rotation, in degrees.
    scale : float, default=0.08
        The largest relative change of the width and of the height.
    shear : float, default=0.08
        The largest horizontal shear, as a slope.
    lighting : float, default=0.3
        The largest relative change of the contrast, and of the light from one side to the other.
    flip : bool or "auto", default="auto"
        Whether to flip half of the images horizontally. With "auto", an estimator starts to do so
        after a fifth of the fit, if its network then finds flipped images still like their class,
        as faces are and letters are not. Outside an estimator, "auto" means False.
    rotate90 : bool or "auto", default="auto"
        Whether to flip each batch as a whole and rotate it by a multiple of 90 degrees, which
        makes up to eight classes of each. With "auto", an estimator does so if it has over 100
        classes and the test behind ``flip="auto"`` plainly fails, as for handwritten characters.
    class_warp : float, default=0.0
        The deviation, as a share of the side, of a smooth warp that an estimator gives alike to all
        the images of a class in a batch, with a flip of half of the classes. It makes new classes
        of images that line up. Outside an estimator, which knows the classes, it does nothing.

    Examples
    --------
    >>> import torch
    >>> from metriclearn.deep import Augmentation
    >>> Augmentation(rotation=15, flip=True)(torch.rand(4, 3, 32, 32)).shape
    torch.Size([4, 3, 32, 32])
    """

    _: KW_ONLY
    shift: float = 0.06
    rotation: float = 8.0
    scale: float = 0.08
    shear: float = 0.08
    lighting: float = 0.3
    flip: bool | str = "auto"
    rotate90: bool | str = "auto"
    class_warp: float = 0.0

    def _check_parameters(self) -> None:
        for name in ("shift", "rotation", "scale", "shear", "lighting", "class_warp"):
            check_number(name, getattr(self, name), allow_low=True)
        check_flag_or_auto("flip", self.flip)
        check_flag_or_auto("rotate90", self.rotate90)

    def __call__(self, images: Tensor) -> Tensor:
        self._check_parameters()
        if self.rotate90 != "auto" and self.rotate90:
            (images,) = rotate_together((images,), *torch.randint(2, (3,)).tolist())
        n_images, _, height, width = images.shape

        def draw(size: float, *shape: int) -> Tensor:
            return size * (2 * torch.rand(n_images, *shape, device=images.device) - 1)

        angle = draw(math.radians(self.rotation))
        # The grid runs from -1 to 1 along both sides, whatever their lengths.
        across = (draw(self.shear) - angle.sin()) * height / width
        linear = torch.stack(
            [angle.cos(), across, angle.sin() * width / height, angle.cos()], dim=1
        )
        stretch = draw(self.scale, 1, 2).exp()
        if self.flip != "auto" and self.flip:
            stretch[:, 0, 0] *= draw(1).sign()
        affine = torch.cat([linear.view(-1, 2, 2) * stretch, draw(2 * self.shift, 2, 1)], dim=2)
        # One product gives each pixel's origin and light, several times faster than affine_grid.
        affine = torch.cat([affine, draw(self.lighting, 1, 3)], dim=1)
        down, along = ((2 * torch.arange(side) + 1) / side - 1 for side in (height, width))
        pixels = torch.cartesian_prod(torch.ones(1), down, along).flip(1).T.to(images.device)
        fields = (affine.flatten(0, 1) @ pixels).view(n_images, 3, height, width)
        grid = fields[:, :2].permute(0, 2, 3, 1)
        moved = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        return moved * fields[:, 2:].exp()
