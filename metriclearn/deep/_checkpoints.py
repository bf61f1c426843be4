"""This module reads and writes the state of an unfinished fit."""

import pickle
from pathlib import Path
from typing import Any

import torch

from metriclearn._files import replacing

FORMAT = "metriclearn checkpoint 2"


def _upgrade_from_1(saved: dict[str, Any]) -> None:
    """Rename the fields of a version 1 checkpoint, in place."""
    state, parameters = saved.pop("record"), saved["parameters"]
    state["flip_and_rotate90"] = state.pop("flip_and_turn")
    if "augment__turn" in parameters:
        parameters["augment__rotate90"] = parameters.pop("augment__turn")
    saved.update(format=FORMAT, state=state, hard_negatives=saved.pop("rivals"))


def read_checkpoint(path: Any) -> dict[str, Any] | None:
    """Return the saved state, or None if there is no file yet.

    A bad path fails here, before any training is lost.
    """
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
    if isinstance(state, dict) and state.get("format") == "metriclearn checkpoint 1":
        _upgrade_from_1(state)
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise ValueError(
            f"{path} is not a checkpoint that this release can read. Use another path."
        )
    return state


def write_checkpoint(path: Any, state: dict[str, Any]) -> None:
    with replacing(Path(path)) as file:
        torch.save(state | {"format": FORMAT}, file)
