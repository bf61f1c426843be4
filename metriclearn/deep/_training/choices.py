"""This module resolves the parameters that are left to the fit. docs/training.md lists them."""

from typing import Any, NamedTuple

import torch
from torch import nn

from metriclearn._typing import Array
from metriclearn.deep._backbones import Backbone
from metriclearn.deep._devices import supports_bfloat16
from metriclearn.deep._training.optimisation import TAKE_MUON, OptimisationConfig
from metriclearn.deep._training.validation import MANY_CLASSES, HoldOut, n_usable_classes
from metriclearn.deep.networks import CNN, MLP, SequenceNetwork, SignalNetwork, TextNetwork
from metriclearn.deep.pretrained import Pretrained

# A head that stops early moves slowly, so that an epoch does not step past the best weights.
# Its rate is this over the root of its number of inputs, which turns each row by 1% at most.
HEAD_STEP = 0.01
# A few held-out classes cannot tell closer scores apart, and trained ones gain from more steps.
HEAD_TOLERANCE = 0.005
# The attribute in which each network keeps the strength of its input noise.
_NOISE = {MLP: "noise", SignalNetwork: "noise", TextNetwork: "dropout", SequenceNetwork: "masking"}


class Stopping(NamedTuple):
    """This record says whether a fit stops early, on what data, and what it does afterwards."""

    is_early: bool
    hold_out: HoldOut
    refits: bool
    from_start: bool  # whether the untrained weights compete
    tolerance: float


def trains_only_a_head(model: Any) -> bool:
    """Return whether one tower's trained layers sit on a frozen embedding that they could spoil."""
    if model._has_two_domains:
        return False
    if isinstance(model.network, nn.Module):
        return not any(weight.requires_grad for weight in model.network.parameters())
    return isinstance(model.network, Pretrained) and bool(model.network.freeze)


def choose_stopping(
    model: Any, labels: Array | None, has_validation_data: bool, is_warm: bool, is_partial: bool
) -> Stopping:
    is_new_head = trains_only_a_head(model) and not is_warm
    guards = is_new_head and labels is not None and n_usable_classes(labels) >= MANY_CLASSES
    if model.early_stopping == "auto":
        is_early = (has_validation_data or guards) and not is_partial
    elif (is_early := bool(model.early_stopping)) and is_partial:
        raise ValueError("partial_fit trains one epoch, so it cannot stop early.")
    holds_out = is_early and not has_validation_data
    if holds_out and labels is None:
        for name, needs_labels in (("validation_split", "classes"), ("scoring", "map_at_r")):
            if getattr(model, name) == needs_labels:
                raise ValueError(f"{name}={needs_labels!r} needs class labels. Use fit, or X_val.")
    split, scoring = model.validation_split, model.scoring
    if split == "auto" and guards:
        split = "classes"
    if scoring == "auto":
        scoring = "map_at_r" if guards else "auc"
    refits = holds_out and (is_new_head if model.refit == "auto" else bool(model.refit))
    hold_out = HoldOut(model.validation_fraction * holds_out, split, scoring)
    tolerance = model.score_tolerance
    tolerance = HEAD_TOLERANCE * is_new_head if tolerance == "auto" else float(tolerance)
    return Stopping(is_early, hold_out, refits, is_early and is_new_head, tolerance)


def choose_optimisation(
    model: Any, encoders: list[nn.Module], is_gentle: bool, is_partial: bool
) -> OptimisationConfig:
    optimizer, rate, scheduler = model.optimizer, model.learning_rate, model.scheduler
    takes_muon = any(type(part) in TAKE_MUON for each in encoders for part in each.modules())
    if optimizer == "auto":
        optimizer = "muon" if takes_muon else "adamw"
    elif optimizer == "muon" and not takes_muon:
        raise ValueError("optimizer='muon' is for the 'cnn' and 'signal' networks.")
    if rate is None and is_gentle and not callable(optimizer):
        linear = next(part for part in encoders[0].modules() if isinstance(part, nn.Linear))
        rate = HEAD_STEP / linear.in_features**0.5
    if scheduler == "auto":
        scheduler = "constant" if is_gentle or is_partial else "linear"
    elif is_partial and scheduler in ("linear", "cosine"):
        raise ValueError(f"scheduler={scheduler!r} needs an end, which partial_fit does not know.")
    fixed = model.weight_decay, model.backbone_lr_factor
    return OptimisationConfig(optimizer, rate, *fixed, scheduler, model.scheduler_interval)


def choose_precision(precision: str, encoders: list[nn.Module], device: torch.device) -> str:
    if precision != "auto":
        return precision
    parts = (part for encoder in encoders for part in encoder.modules())
    is_heavy = any(isinstance(part, CNN | Backbone) for part in parts)
    return "bfloat16" if is_heavy and supports_bfloat16(device) else "float32"


def set_input_noise(noise: Any, encoders: list[nn.Module]) -> list[float]:
    """Give the encoders that noise unless it is "auto", and return what each one adds."""
    found = [[part for part in each.modules() if type(part) in _NOISE] for each in encoders]
    parts = [part for own in found for part in own]
    if noise != "auto":
        if noise and not parts:
            raise ValueError("This network adds no input noise. Use augment for that.")
        for part in parts:
            if _NOISE[type(part)] != "noise" and noise >= 1:
                raise ValueError("input_noise is the share of tokens to hide, so keep it below 1.")
            setattr(part, _NOISE[type(part)], float(noise))
    return [getattr(own[0], _NOISE[type(own[0])]) if own else 0.0 for own in found]
