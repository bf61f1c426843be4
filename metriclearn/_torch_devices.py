"""This module chooses the torch device."""

from typing import Any

import torch


def choose_device(name: Any, *, required: bool = True) -> torch.device:
    """Return the named device. An absent one is an error if ``required``, or else the CPU."""
    cpu = torch.device("cpu")
    present = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if name == "auto":
        # Apple's MPS lacks float64, and in older releases of torch some of the networks' layers.
        return present if present and present.type != "mps" else cpu
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be 'auto' or a torch device, not {name!r}.") from error
    is_present = present and present.type == device.type
    if device.type == "cpu" or (
        is_present and (device.index or 0) < torch.accelerator.device_count()
    ):
        return device
    if required:
        raise ValueError(f"This machine has no device {name!r}. Use device='auto'.")
    return cpu
