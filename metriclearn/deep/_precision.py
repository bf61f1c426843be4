"""This module keeps losses and miners in at least float32 under mixed precision."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def _widened(value: Any) -> Any:
    is_short = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_short else value


def full_precision(function: Function) -> Function:
    """Run a function outside autocast, with its 16-bit tensors widened to float32.

    A sum over triplets overflows float16, and bfloat16 cannot count past 256.
    """

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        values = [*arguments, *keywords.values()]
        device = next((value.device.type for value in values if isinstance(value, Tensor)), "cpu")
        with torch.autocast(device, enabled=False):
            widened = {name: _widened(value) for name, value in keywords.items()}
            return function(*map(_widened, arguments), **widened)

    return cast(Function, call)
