"""Random changes to pictures that keep their class."""

import math

import torch
from sklearn.base import BaseEstimator
from torch import Tensor
from torch.nn import functional

from metriclearn._validation import check_flag_or_auto, check_number


class Augmentation(BaseEstimator):
    """Moves and relights each picture of a batch of shape (n, channels, height, width).

    Each change is drawn uniformly, up to the given size, and 0 turns it off.

    Parameters
    ----------
    shift : float, default=0.06
        As a share of the side.
    rotation : float, default=8.0
        In degrees.
    scale : float, default=0.08
        Relative change of the width and of the height.
    shear : float, default=0.08
    lighting : float, default=0.3
        Relative change of the contrast, and of the light from one side to the other.
    flip : bool or "auto", default="auto"
        Mirror half of the pictures. With "auto", an estimator starts to do so after a fifth of the
        fit, if its network then finds mirrored pictures still like their class, as faces are and
        letters are not. Outside an estimator, "auto" means False.
    turn : bool or "auto", default="auto"
        Mirror and turn each batch as a whole, by quarter turns, which makes up to eight classes of
        each. With "auto", an estimator does so if it has over 100 classes and the test behind
        ``flip="auto"`` plainly fails, as for handwritten characters.
    """

    def __init__(
        self,
        *,
        shift: float = 0.06,
        rotation: float = 8.0,
        scale: float = 0.08,
        shear: float = 0.08,
        lighting: float = 0.3,
        flip: bool | str = "auto",
        turn: bool | str = "auto",
    ) -> None:
        self.shift = shift
        self.rotation = rotation
        self.scale = scale
        self.shear = shear
        self.lighting = lighting
        self.flip = flip
        self.turn = turn

    def __call__(self, pictures: Tensor) -> Tensor:
        for name in ("shift", "rotation", "scale", "shear", "lighting"):
            check_number(name, getattr(self, name), allow_low=True)
        check_flag_or_auto("flip", self.flip)
        check_flag_or_auto("turn", self.turn)
        n_pictures, _, height, width = pictures.shape
        if self.turn != "auto" and self.turn:
            *mirrored, transposed = torch.randint(2, (3,)).tolist()
            pictures = pictures.flip([axis for axis in (2, 3) if mirrored[axis - 2]])
            pictures = pictures.mT if transposed and height == width else pictures

        def draw(size: float, *shape: int) -> Tensor:
            return size * (2 * torch.rand(n_pictures, *shape, device=pictures.device) - 1)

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
        # One product gives each pixel's source and light, several times faster than affine_grid.
        affine = torch.cat([affine, draw(self.lighting, 1, 3)], dim=1)
        down, along = ((2 * torch.arange(side) + 1) / side - 1 for side in (height, width))
        places = torch.cartesian_prod(torch.ones(1), down, along).flip(1).T.to(pictures.device)
        fields = (affine.flatten(0, 1) @ places).view(n_pictures, 3, height, width)
        grid = fields[:, :2].permute(0, 2, 3, 1)
        moved = functional.grid_sample(pictures, grid, padding_mode="border", align_corners=False)
        return moved * fields[:, 2:].exp()
