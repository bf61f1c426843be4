"""This module reads and writes the state of an unfinished fit."""

import hashlib
import pickle
from collections.abc import Iterator, Sequence
from os import PathLike
from os.path import isfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy import sparse

from metriclearn._files import replacing
from metriclearn._images import decode, has_high_depth
from metriclearn._linalg import BLOCK_ENTRIES
from metriclearn._threads import row_blocks

FORMAT = "metriclearn checkpoint 2"


def _contents(value: Any) -> Iterator[bytes]:
    """Yield the bytes of a table, a collection of samples or a sample, in pieces."""
    if isinstance(value, str | PathLike):
        yield Path(value).read_bytes() if isfile(value) else str(value).encode(errors="replace")
    elif isinstance(value, Image.Image):
        yield from _contents(np.asarray(value if has_high_depth(value) else decode(value)))
    elif sparse.issparse(value):
        table = value.tocsr()
        yield from _contents([table.indptr, table.indices, table.data])
    elif isinstance(value, Sequence):
        yield len(value).to_bytes(8)
        for item in value:
            yield from _contents(item)
    elif (array := np.atleast_1d(value)).dtype.kind in "biuf":
        for block in row_blocks(len(array), BLOCK_ENTRIES // max(1, array[:1].size)):
            yield array[block].astype(np.float64).tobytes()
    else:
        yield from _contents([str(item) for item in array] if np.ndim(value) == 0 else list(array))


def digest_of(data: list[Any]) -> str:
    """Return a hash of all the samples, labels and constraints of a fit, with files' contents."""
    digest = hashlib.sha256()
    for piece in _contents(data):
        digest.update(len(piece).to_bytes(8))
        digest.update(piece)
    return digest.hexdigest()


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
