"""This module reads and writes the state of an unfinished fit."""

import hashlib
import pickle
import re
from collections.abc import Iterator, Sequence
from functools import partial
from numbers import Real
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
from metriclearn.deep._model_files import outputs_agree
from metriclearn.deep._readers.samples import kind_of
from metriclearn.deep._readers.syntax import read_trees
from metriclearn.deep._training.supervision import LabelSupervision
from metriclearn.deep._training.trainer import Trainer, TrainingState
from metriclearn.deep._training.validation import BestEpoch

FORMAT = "metriclearn checkpoint 2"


def _contents(value: Any, reads_files: bool = False) -> Iterator[bytes]:
    """Yield the bytes of a table, a collection of samples or a sample, in pieces."""
    if isinstance(value, str | PathLike):
        is_file = reads_files and isfile(value)
        yield Path(value).read_bytes() if is_file else str(value).encode(errors="replace")
    elif isinstance(value, Image.Image):
        yield from _contents(np.asarray(value if has_high_depth(value) else decode(value)))
    elif sparse.issparse(value):
        table = value.tocsr()
        yield from _contents([table.indptr, table.indices, table.data])
    elif isinstance(value, Sequence):
        yield len(value).to_bytes(8)
        for item in value:
            yield from _contents(item, reads_files)
    elif (array := np.atleast_1d(value)).dtype.kind in "biuf":
        for block in row_blocks(len(array), BLOCK_ENTRIES // max(1, array[:1].size)):
            yield array[block].astype(np.float64).tobytes()
    else:
        items = list(map(str, array)) if np.ndim(value) == 0 else list(array)
        yield from _contents(items, reads_files)


def comparable(samples: Any) -> Any:
    """Write trees as strings, since an ``ast`` node has no contents to hash and a tuple is deep."""
    return list(map(repr, read_trees(samples))) if kind_of(samples) == "tree" else samples


def digest_of(data: list[Any], reads_files: bool) -> str:
    """Return a hash of all the samples, labels and constraints of a fit, with files' contents."""
    digest = hashlib.sha256()
    for piece in _contents(data, reads_files):
        digest.update(len(piece).to_bytes(8))
        digest.update(piece)
    return digest.hexdigest()


def describe(value: Any, is_inner: bool = False) -> str:
    """Describe a parameter by its type and plain settings, alike in every run of a program."""
    if isinstance(value, str | Real | None):
        return str(value)
    if isinstance(value, np.ndarray) and not is_inner:
        return describe(value.tolist())
    if isinstance(value, list | tuple | range):
        return f"({', '.join(describe(item, is_inner) for item in value)})"
    if isinstance(value, dict):
        return describe(sorted(value.items(), key=lambda item: str(item[0])), is_inner)
    if isinstance(value, partial):
        return describe([value.func, value.args, value.keywords], is_inner)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    # An object's other attributes may lead anywhere, as a logger does.
    if isinstance(value, type) or (is_inner and not isinstance(value, torch.nn.Module)):
        return name
    if code := getattr(value, "__code__", None):
        numbers = [constant for constant in code.co_consts if isinstance(constant, Real)]
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        plain = [item for item in captured if isinstance(item, str | Real)]
        return name + describe([code.co_names, numbers, value.__defaults__, plain], True)
    settings = getattr(value, "__dict__", {}).items()
    kept = {key: item for key, item in settings if not re.match("_(?!modules)|training$", key)}
    return name + describe(kept, True)


def _upgrade_from_1(saved: dict[str, Any]) -> None:
    """Rename the fields of a version 1 checkpoint, in place."""
    state, parameters = saved.pop("record"), saved["parameters"]
    if "augment__turn" in parameters:
        parameters["augment__rotate90"] = parameters.pop("augment__turn")
    best = {name: state.pop(f"best_{name}") for name in ("score", "epoch", "weights")}
    saved["augmentation"] = best["augmentation"] = state.pop("flip_and_turn")
    saved["best"] = best | {"improved_at": best["epoch"], "highest": best["score"]}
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


class Checkpointer:
    """A checkpointer writes a trainer's state, and resumes it only into the same fit.

    ``identity`` tells fits apart, by their seed, parameters, data, first batch and first outputs.
    """

    def __init__(self, path: Any, every: int, identity: dict[str, Any]) -> None:
        self._path, self._every, self._identity = path, every, identity

    def __call__(self, trainer: Trainer) -> None:
        if trainer.state.n_steps % self._every and trainer.state.progress < 1:
            return
        sampler = getattr(trainer.supervision, "sampler", None)
        negatives = None if sampler is None else sampler.hard_negatives
        contents = {
            "format": FORMAT,
            "weights": trainer.trainable.state_dict(),
            "optimiser": trainer.optimisation.state_dict(),
            "state": vars(trainer.state),
            "best": vars(trainer.best),
            "augmentation": trainer.augmenter.choice,
            "hard_negatives": None if negatives is None else torch.from_numpy(negatives),
        }
        with replacing(Path(self._path)) as file:
            torch.save(self._identity | contents, file)

    def resume(self, trainer: Trainer, saved: dict[str, Any]) -> None:
        own = self._identity
        # An older file has fewer parameters, and may lack the data or the outputs.
        outputs = saved.get("untrained", own["untrained"])
        if not (
            saved["parameters"].items() <= own["parameters"].items()
            and saved.get("data", own["data"]) == own["data"]
            and saved["rows"] == own["rows"]
            and outputs_agree(outputs.numpy(), own["untrained"].numpy())
        ):
            raise ValueError(
                f"{self._path} is the checkpoint of a fit with other data or parameters. "
                "Delete it, or use another path."
            )
        trainer.trainable.load_state_dict(saved["weights"])
        trainer.start_at(TrainingState(**saved["state"]))
        trainer.optimisation.load_state_dict(saved["optimiser"])
        trainer.best = BestEpoch(**saved["best"])
        trainer.augmenter.choose(saved["augmentation"])
        supervision = trainer.supervision
        if saved["hard_negatives"] is not None and isinstance(supervision, LabelSupervision):
            supervision.sampler.hard_negatives = saved["hard_negatives"].numpy()
