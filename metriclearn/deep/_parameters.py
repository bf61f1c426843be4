"""This module declares and checks the parameters that both Siamese estimators have."""

from dataclasses import KW_ONLY
from os import PathLike
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from metriclearn._validation import (
    check_count,
    check_flag,
    check_flag_or_auto,
    check_number,
    check_option,
)
from metriclearn.base import MetricLearner, estimator_parameters
from metriclearn.deep._towers import NETWORKS, ImageOptions
from metriclearn.deep._training.criterion import (
    HEADS,
    LOSSES,
    PROXY_LOSSES,
    has_class_weights,
    takes_indices,
)
from metriclearn.deep._training.optimisation import OPTIMIZERS, SCHEDULES
from metriclearn.deep.augmentation import Augmentation
from metriclearn.deep.losses import Loss, VerificationLoss
from metriclearn.deep.miners import MINING
from metriclearn.deep.pretrained import Pretrained

# The parameters that take either one of these names or an object.
NAMED_OR_OBJECT = {
    "loss": [*LOSSES, *HEADS, *PROXY_LOSSES],
    "mining": MINING,
    "optimizer": OPTIMIZERS,
    "scheduler": ["auto", *SCHEDULES],
}
_NAMED = {
    "scheduler_interval": ["epoch", "step"],
    "precision": ["auto", "float32", "bfloat16"],
    "validation_split": ["auto", "classes", "rows"],
    "scoring": ["auto", "auc", "map_at_r"],
}


def check_network(name: str, network: Any) -> None:
    if not isinstance(network, nn.Module | Pretrained) and network not in NETWORKS:
        raise ValueError(
            f"{name} must be a torch module, a Pretrained or one of "
            f"{', '.join(map(repr, NETWORKS))}, not {network!r}."
        )


@estimator_parameters
class SiameseParameters(MetricLearner):
    """This base class holds the parameters, which ``Siamese`` documents."""

    network: Any = "auto"
    _: KW_ONLY
    n_components: int | str | None = "auto"
    matryoshka_dims: Any = None
    normalize: bool = True
    loss: Any = "supcon"
    margin: float | None = None
    mining: Any = "semi-hard"
    remine_every: int | None = None
    classification_weight: float = 0.0
    width: int | None = None
    input_noise: float | str = "auto"
    image_size: int | tuple[int, int] | None = None
    pixel_range: tuple[float, float] | None = None
    augment: Any = "auto"
    mirror: bool | str = "auto"
    batch_size: int = 128
    n_per_class: int = 4
    optimizer: Any = "auto"
    learning_rate: float | None = None
    weight_decay: float | None = None
    backbone_lr_factor: float = 0.03
    scheduler: Any = "auto"
    scheduler_interval: str = "epoch"
    max_epochs: int | None = None
    max_time: float | None = None
    early_stopping: bool | str = "auto"
    validation_fraction: float = 0.1
    validation_split: str = "auto"
    scoring: str = "auto"
    n_iter_no_change: int = 10
    score_tolerance: float | str = "auto"
    refit: bool | str = "auto"
    callbacks: Any = None
    warm_start: bool = False
    checkpoint: str | PathLike | None = None
    checkpoint_every: int = 500
    device: Any = "auto"
    precision: str = "auto"
    n_workers: int = 0
    cache_size: float = 100
    n_jobs: int | None = None
    verbose: bool = False
    random_state: Any = None

    def _check_parameters(self) -> None:
        check_network("network", self.network)
        for name, options in _NAMED.items():
            check_option(name, getattr(self, name), options)
        if self.n_components != "auto":
            check_count("n_components, unless 'auto',", self.n_components, allow_none=True)
        for name in ("remine_every", "width", "max_epochs"):
            check_count(name, getattr(self, name), allow_none=True)
        for name in ("batch_size", "n_per_class", "n_iter_no_change", "checkpoint_every"):
            check_count(name, getattr(self, name))
        if self.n_workers != 0:
            check_count("n_workers, unless 0,", self.n_workers)
        for name in ("normalize", "warm_start", "verbose"):
            check_flag(name, getattr(self, name))
        for name in ("early_stopping", "refit", "mirror"):
            check_flag_or_auto(name, getattr(self, name))
        for name in ("margin", "weight_decay", "learning_rate", "max_time"):
            if getattr(self, name) is not None:
                check_number(
                    name, getattr(self, name), allow_low=name in ("margin", "weight_decay")
                )
        for name in ("classification_weight", "backbone_lr_factor", "cache_size"):
            check_number(name, getattr(self, name), allow_low=True)
        for name in ("input_noise", "score_tolerance"):
            if getattr(self, name) != "auto":
                check_number(f"{name}, unless 'auto',", getattr(self, name), allow_low=True)
        check_number("validation_fraction", self.validation_fraction, high=1)
        if self.matryoshka_dims is not None and np.ndim(self.matryoshka_dims) != 1:
            raise ValueError(f"matryoshka_dims must list lengths, not {self.matryoshka_dims!r}.")
        for length in self._nested_lengths():
            check_count("Each of matryoshka_dims", length)
        self._check_objects()

    def _check_objects(self) -> None:
        for name, options in NAMED_OR_OBJECT.items():
            value = getattr(self, name)
            if isinstance(value, Optimizer | LRScheduler):
                raise ValueError(
                    f"This {name} is tied to weights that the fit does not train, since it trains "
                    f"a copy. Pass its class, or functools.partial({type(value).__name__}, ...)."
                )
            if isinstance(value, type) and name in ("loss", "mining"):
                raise ValueError(f"{name} must be an instance. Call {value.__name__}().")
            if not callable(value):
                check_option(name, value, options)
        if callable(self.loss) and self.margin is not None:
            raise ValueError("margin applies to a loss given by name. Set it on the loss object.")
        if callable(self.mining) and not self._takes_listed_pairs():
            raise ValueError("This loss takes no mined pairs or triplets. Leave mining unset.")
        if not (callable(self.augment) or self.augment in ("auto", True, False, None)):
            raise ValueError(f"augment must be 'auto', False or a callable, not {self.augment!r}.")
        if isinstance(self.augment, Augmentation):
            self.augment._check_parameters()
        if not all(map(callable, self._callbacks())):
            raise ValueError(f"callbacks must be functions, not {self.callbacks!r}.")

    def _takes_listed_pairs(self) -> bool:
        if isinstance(self.loss, str):
            return self.loss not in PROXY_LOSSES
        return isinstance(self.loss, Loss) or takes_indices(self.loss)

    def _learns_classes(self) -> bool:
        return has_class_weights(self.loss) or bool(self.classification_weight)

    def _check_needs_no_labels(self) -> None:
        for name, is_used in {
            "classification_weight": self.classification_weight,
            "remine_every": self.remine_every,
            "A miner": callable(self.mining),
            "This loss": has_class_weights(self.loss) or not self._takes_listed_pairs(),
        }.items():
            if is_used:
                raise ValueError(f"{name} needs class labels. Use fit, or leave it unset.")

    def _head_kind(self) -> str | None:
        if isinstance(self.loss, VerificationLoss):
            return self.loss.kind
        return self.loss if self.loss in HEADS else None

    def _trains_only_a_head(self) -> bool:
        """Say whether the trained layers sit on a frozen embedding that they could spoil."""
        if self._has_two_domains:
            return False
        if isinstance(self.network, nn.Module):
            return not any(weight.requires_grad for weight in self.network.parameters())
        return isinstance(self.network, Pretrained) and bool(self.network.freeze)

    def _callbacks(self) -> list[Any]:
        if isinstance(self.callbacks, list | tuple | None):
            return list(self.callbacks or ())
        return [self.callbacks]

    def _nested_lengths(self) -> list[int]:
        return [] if self.matryoshka_dims is None else list(self.matryoshka_dims)

    def _image_options(self) -> ImageOptions:
        size = levels = None
        if self.image_size is not None:
            sides = [self.image_size] * 2 if np.ndim(self.image_size) == 0 else self.image_size
            if np.shape(sides) != (2,):
                raise ValueError(f"image_size must be a side or (height, width), not {sides!r}.")
            height, width = size = tuple(np.asarray(sides).tolist())
            check_count("image_size", height)
            check_count("image_size", width)
        if self.pixel_range is not None:
            if np.shape(self.pixel_range) != (2,):
                raise ValueError(f"pixel_range must be (black, white), not {self.pixel_range!r}.")
            black, white = self.pixel_range
            check_number("The black of pixel_range", black, low=-np.inf)
            check_number("The white of pixel_range", white, low=black)
            levels = float(black), float(white)
        return ImageOptions(size, levels)
