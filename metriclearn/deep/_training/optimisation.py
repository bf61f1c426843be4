"""This module builds torch's optimisers and learning-rate schedulers for a fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from metriclearn.deep._backbones import Backbone
from metriclearn.deep._training.auxiliary import AuxiliaryLoss
from metriclearn.deep._training.muon import Muon
from metriclearn.deep.losses import ArcFaceLoss, ProxyAnchorLoss, VerificationLoss
from metriclearn.deep.networks import (
    CNN,
    MLP,
    SequenceNetwork,
    SignalNetwork,
    TextNetwork,
    TreeNetwork,
)

# The learning rate and the weight decay, by the innermost of these modules that holds a weight.
DEFAULT_RATES: dict[type, tuple[float, float]] = {
    nn.Module: (1e-3, 0.01),
    Backbone: (1e-3, 0.01),  # before backbone_lr_factor
    CNN: (1e-2, 0.1),
    MLP: (2e-3, 0.1),
    SequenceNetwork: (3e-3, 0.1),
    SignalNetwork: (1e-2, 0.1),
    TextNetwork: (1e-2, 0.1),
    TreeNetwork: (1e-2, 0.1),
    AuxiliaryLoss: (1e-2, 0.0),
    VerificationLoss: (1e-2, 0.0),
    ArcFaceLoss: (1e-2, 0.0),
    ProxyAnchorLoss: (1e-2, 0.0),
}
OPTIMIZERS = ("auto", "adamw", "muon")
# Under "muon", the matrices of these networks take Muon, and all other weights AdamW.
TAKE_MUON = (CNN, SignalNetwork)
WARM_UP = 0.05


def _with_warm_up(decay: Callable[[float], float], progress: float) -> float:
    if progress < WARM_UP:
        return max(0.01, progress / WARM_UP)
    return max(0.01, decay(min(1, (progress - WARM_UP) / (1 - WARM_UP))))


# The share of the peak learning rate, as the fit's progress runs from 0 to 1.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": partial(_with_warm_up, lambda done: 1 - done),
    "cosine": partial(_with_warm_up, lambda done: (1 + math.cos(math.pi * done)) / 2),
    "constant": lambda progress: 1.0,
}


@dataclass(frozen=True)
class OptimisationConfig:
    """This config holds the estimator's parameters of the same names, with "auto" resolved."""

    optimizer: Any
    learning_rate: float | None
    weight_decay: float | None
    backbone_lr_factor: float
    scheduler: Any
    scheduler_interval: str


def _owners(model: nn.Module) -> dict[nn.Parameter, type]:
    owners: dict[nn.Parameter, type] = {}
    for module in model.modules():
        if module is model or type(module) in DEFAULT_RATES:
            kind: type = nn.Module if module is model else type(module)
            owners |= {weight: kind for weight in module.parameters() if weight.requires_grad}
    return owners


def _build_optimizers(
    owners: dict[nn.Parameter, type], config: OptimisationConfig
) -> list[Optimizer]:
    members: dict[tuple[type, bool], list[nn.Parameter]] = {}
    for weight, kind in owners.items():
        members.setdefault((kind, weight.ndim > 1), []).append(weight)
    groups: dict[tuple[type, bool], dict[str, Any]] = {}
    for (kind, is_matrix), weights in members.items():
        # The user's optimiser keeps its own settings, unless the estimator's are given.
        rate, decay = (None, None) if callable(config.optimizer) else DEFAULT_RATES[kind]
        group = groups[kind, is_matrix] = {"params": weights}
        if (rate := config.learning_rate or rate) is not None:
            group["lr"] = float(rate)
        if (decay := decay if config.weight_decay is None else config.weight_decay) is not None:
            group["weight_decay"] = float(decay * is_matrix)
    if callable(config.optimizer):
        optimizers = [config.optimizer(list(groups.values()))]
        if not isinstance(optimizers[0], Optimizer):
            raise ValueError(f"optimizer must return a torch Optimizer, not {optimizers[0]!r:.80}.")
    else:
        for_muon = [
            groups.pop(key)
            for key in members
            if config.optimizer == "muon" and key[1] and key[0] in TAKE_MUON
        ]
        adamw = partial(torch.optim.AdamW, betas=(0.9, 0.99), fused=True)
        chosen: Any = (Muon, for_muon), (adamw, list(groups.values()))
        optimizers = [build(own) for build, own in chosen if own]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        if owners[group["params"][0]] is Backbone:
            group["lr"] *= float(config.backbone_lr_factor)
    return optimizers


class Optimisation:
    """An optimisation steps the optimisers of a model, and their schedulers.

    ``progress`` is where a named schedule starts, and ``n_intervals`` is the number of steps or
    epochs that the user's scheduler will see, if that is known.
    """

    def __init__(
        self, model: nn.Module, config: OptimisationConfig, progress: float, n_intervals: int | None
    ) -> None:
        owners = _owners(model)
        self.weights, self._config, self._progress = list(owners), config, progress
        self._optimizers = _build_optimizers(owners, config)
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        rank = {weight: (kind is Backbone, weight.ndim < 2) for weight, kind in owners.items()}
        # The fit reports the group of the first matrix that is not pretrained.
        first = min(self.weights, key=rank.__getitem__)
        self._main = next(group for group in groups if group["params"][0] is first)
        self.peak_rate, self.weight_decay = self.learning_rate, self._main.get("weight_decay", 0.0)
        self._schedulers = [self._build_scheduler(each, n_intervals) for each in self._optimizers]

    def _build_scheduler(self, optimizer: Optimizer, n_intervals: int | None) -> Any:
        build = self._config.scheduler
        if isinstance(build, str):
            return LambdaLR(optimizer, lambda _: SCHEDULES[build](self._progress))
        given = getattr(build, "keywords", {}).keys() & {"total_steps", "epochs"}
        if "total_steps" not in signature(build).parameters or given:
            return build(optimizer)
        if n_intervals is None:
            raise ValueError("This scheduler needs total_steps. Set max_epochs, or give it those.")
        return build(optimizer, total_steps=n_intervals)

    @property
    def learning_rate(self) -> float:
        return float(self._main["lr"])

    def step(self) -> None:
        for weight in self.weights if isinstance(self._config.optimizer, str) else ():
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = weight.grad.to_dense()
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def advance(self, progress: float, entry: dict[str, Any] | None) -> None:
        """Move the schedule past a step. ``entry`` is the log of an epoch that the step ended."""
        self._progress = progress
        by_step = (
            isinstance(self._config.scheduler, str) or self._config.scheduler_interval == "step"
        )
        for scheduler in self._schedulers:
            if not isinstance(scheduler, ReduceLROnPlateau):
                if by_step or entry:
                    scheduler.step()
            elif entry and "validation_score" in entry:
                score = entry["validation_score"]
                scheduler.step(score if scheduler.mode == "max" else 1 - score)
            elif entry:
                scheduler.step(-entry["loss"] if scheduler.mode == "max" else entry["loss"])

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in (*self._optimizers, *self._schedulers)]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if "parts" in saved:
            for part, state in zip(
                (*self._optimizers, *self._schedulers), saved["parts"], strict=True
            ):
                part.load_state_dict(state)
            return
        # A version 1 checkpoint lists the moments of each weight.
        names = {"means": "exp_avg", "squares": "exp_avg_sq", "counts": "step"}
        moments = {
            weight: {new: saved[old][index].to(weight.device) for old, new in names.items()}
            for index, weight in enumerate(self.weights)
        }
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                optimizer.state.update({weight: moments[weight] for weight in group["params"]})
