"""The state of an unfinished fit, on disk."""

import pickle
from pathlib import Path
from typing import Any

import torch

from metriclearn._files import replacing

FORMAT = "metriclearn checkpoint 1"


def read_checkpoint(path: Any) -> dict[str, Any] | None:
    """None if there is no file yet. A bad path fails here, before any training is lost."""
    if path is None:
        return None
    if not Path(path).resolve().parent.is_dir():
        raise ValueError(f"The folder for checkpoint={path!r} does not exist.")
    if not Path(path).exists():
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError):
        state = None
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ValueError(
            f"{path} is not a checkpoint that this release can read. Use another path."
        )
    return state


def write_checkpoint(path: Any, state: dict[str, Any]) -> None:
    with replacing(Path(path)) as file:
        torch.save(state | {"format": FORMAT}, file)
