"""The fingerprint of a fitted model, by which a gallery knows whose embeddings it holds.

It is a digest of what the model has learned and, where that does not settle the outputs, a colon
and a sketch of them. Stores keep it, and users may no longer have the samples to enrol again. So
the way that it is computed must not change between releases.
"""

import hashlib
import sys
import zlib
from functools import partial
from inspect import signature
from os import PathLike, fspath
from types import FunctionType
from typing import Any

import numpy as np
from scipy import sparse

from metriclearn._models import steps_of
from metriclearn._schema import declared_fields
from metriclearn.base import LinearLearner
from metriclearn.gallery._probes import TOLERANCE, sketch_of

NO_MODEL = "no model"
# Parameters and attributes that say how a model runs or ran, and not what it computes.
_INCIDENTAL = {
    *("backend", "copy", "device", "memory", "n_jobs", "random_state", "verbose"),
    *("cv_results_", "history_", "refit_time_"),
}
_MOST_WATCHED_ITEMS, _MOST_HASHED_BYTES = 64, 2**18
_SETTINGS = int | float | str


def _is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _defining_values(model: Any, parents: tuple[int, ...]) -> Any:
    """Return the values that decide what an estimator, or an object inside one, computes."""
    attributes = getattr(model, "__dict__", {})
    if hasattr(model, "_defining_values"):
        return model._defining_values()
    if "_towers" in attributes:
        return [tower.encoder for tower in model._towers]
    if isinstance(model, LinearLearner) and "components_" in attributes:
        return [model.components_, model.mean_ if getattr(model, "center", False) else None]
    if fields := declared_fields(type(model)):
        return {name: attributes[name] for name in (fields.keys() & attributes) - _INCIDENTAL}
    parameters, values = signature(type(model).__init__).parameters, {}
    for name, value in attributes.items():
        if name in _INCIDENTAL:
            continue
        if name in parameters:
            # A parameter that a later release of the library adds will be at its default.
            counts = _digest(value, parents) != _digest(parameters[name].default, parents)
        else:
            is_fitted = name.endswith("_") and not name.startswith("_")
            is_learned = isinstance(value, np.ndarray) or hasattr(value, "get_params")
            counts = is_fitted or is_learned or _is_module(value)
        if counts:
            values[name] = value
    return values


def _digest(value: Any, parents: tuple[int, ...] = (), parts: list[Any] | None = None) -> bytes:
    """Hash a value by content, and list in ``parts`` the objects that it is made of.

    Types that saving may swap, such as tuple and list, hash alike.
    """
    if id(value) in parents:
        return b""
    inner = partial(_digest, parents=(*parents, id(value)), parts=parts)
    content: Any
    match value:
        case np.generic():
            return _digest(value.item())
        case PathLike():
            return _digest(fspath(value))
        case None | int() | float() | str() | bytes() | slice() | range():
            content = ascii(value).encode()
        case np.ndarray() if value.dtype.kind in "biuf":
            ordered = np.ascontiguousarray(value, value.dtype.newbyteorder("<"))
            content = (
                inner([ordered.dtype.str, value.shape]) + hashlib.sha256(ordered.data).digest()
            )
        case np.ndarray():
            return inner(value.tolist())
        case list() | tuple():
            content = b"list" + b"".join(map(inner, value))
        case set() | frozenset():
            content = b"set" + b"".join(sorted(map(inner, value)))
        case dict():
            content = b"dict" + b"".join(sorted(map(inner, value.items())))
        case partial():
            return inner([value.func, value.args, value.keywords])
        case FunctionType(__name__="<lambda>", __code__=code):
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            return inner([code.co_code, code.co_consts, code.co_names, captured])
        case _ if sparse.issparse(value):
            *places, entries = sparse.find(value)
            return inner([value.shape, np.array(places, np.int64), entries])
        case _ if hasattr(value, "to_numpy"):
            return inner(value.to_numpy())
        case _ if _is_module(value):
            tensors = value.state_dict().values()  # whose names and order may change by release
            return inner(sorted(inner(tensor.cpu().float().numpy()) for tensor in tensors))
        case _ if callable(value) and hasattr(value, "__name__"):
            return inner(["function", value.__name__])
        case _:
            if parts is not None:
                parts.append(value)
            found = inner([type(value).__name__, _defining_values(value, (*parents, id(value)))])
            former = getattr(value, "_former_digests", {}).get(found.hex())
            return bytes.fromhex(former) if former else found
    return hashlib.sha256(content).digest()


def keep_digest(model: Any, former_values: dict[str, Any]) -> None:
    """Let a migrated model keep the digest of its former fields, for as long as it is unchanged."""
    former, now = _digest([type(model).__name__, former_values]), _digest(model)
    if former != now:
        vars(model)["_former_digests"] = {now.hex(): former.hex()}


def _watch(value: Any, objects: dict[int, Any], marks: list[Any]) -> None:
    """Collect the objects that a fit would replace, and marks of changes that are made in place."""
    marks.append(id(value))
    if id(value) in objects:
        return
    objects[id(value)] = value
    children: Any = ()
    if value is None or isinstance(value, int | float | str):
        return
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf":
            is_small = value.nbytes <= _MOST_HASHED_BYTES
            marks.append(zlib.crc32(value.ravel("K").data) if is_small else value.sum().tobytes())
    elif isinstance(value, list | tuple | dict):
        marks.append(len(value))
        if len(value) <= _MOST_WATCHED_ITEMS:
            children = value.values() if isinstance(value, dict) else value
    elif _is_module(value):
        # A tensor's version misses what a fused optimiser or an edit of its data does.
        for tensor in (*value.parameters(), *value.buffers()):
            marks += 0 if tensor.is_inference() else tensor._version, repr(tensor.data.sum().item())
        for layer in value.modules():
            marks += type(layer), [v for v in vars(layer).values() if isinstance(v, _SETTINGS)]
    elif hasattr(type(value), "transform"):
        attributes = getattr(value, "__dict__", {})
        children = [child for name, child in attributes.items() if name not in _INCIDENTAL]
    for child in children:
        _watch(child, objects, marks)


def _marks_of(steps: list[Any]) -> tuple[list[Any], dict[int, Any]]:
    objects: dict[int, Any] = {}
    marks: list[Any] = []
    for step in steps:
        _watch(step, objects, marks)
    return marks, objects


def _fingerprint(steps: list[Any]) -> str:
    parts: list[Any] = []
    digest = _digest(steps, parts=parts).hex()
    sketches = [sketch for part in parts if (sketch := sketch_of(part)) is not None]
    if not sketches:
        return digest
    return f"{digest}:{','.join(f'{number + 0:g}' for number in np.sum(sketches, 0).round(3))}"


def is_same_model(first: str, second: str) -> bool:
    """Compare fingerprints, and allow for another machine's rounding of the outputs."""
    if first == second:
        return True
    digests, _, sketches = zip(first.partition(":"), second.partition(":"), strict=True)
    if digests[0] != digests[1] or not all(sketches):  # a store of layout 1 has no sketch
        return digests[0] == digests[1]
    one, other = (np.array(sketch.split(","), float) for sketch in sketches)
    return bool(np.abs(one - other).max() <= TOLERANCE)


class Fingerprinter:
    """A function from a model to its fingerprint, which hashes again only after a change."""

    def __init__(self) -> None:
        # The objects are kept so that no new object can take the address of one.
        self._last: tuple[list[Any], dict[int, Any], str] = [], {}, ""

    def __call__(self, model: Any) -> str:
        if not (steps := steps_of(model)):
            return NO_MODEL
        if _marks_of(steps)[0] != (last := self._last)[0]:
            fingerprint = _fingerprint(steps)  # which may load a model, or count as a call of one
            self._last = last = *_marks_of(steps), fingerprint
        return last[2]
