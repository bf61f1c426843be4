"""A digest of a fitted model, by which a gallery knows whose embeddings it holds.

Stores keep the digest, and users may no longer have the samples to enrol again. So it covers only
what decides the embeddings, and the way that it is computed must not change between releases.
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

# Parameters and attributes that say how a model runs or ran, and not what it computes.
_INCIDENTAL = {
    *("backend", "copy", "device", "memory", "n_jobs", "random_state", "verbose"),
    *("cv_results_", "history_", "refit_time_"),
}
_MOST_WATCHED_ITEMS, _MOST_WATCHED_BYTES = 64, 2**18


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


def _digest(value: Any, parents: tuple[int, ...] = ()) -> bytes:
    """Hash a value by content. Types that saving may swap, such as tuple and list, hash alike."""
    if id(value) in parents:
        return b""
    inner = partial(_digest, parents=(*parents, id(value)))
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
            return inner([type(value).__name__, _defining_values(value, (*parents, id(value)))])
    return hashlib.sha256(content).digest()


def _watch(value: Any, objects: dict[int, Any], marks: list[int]) -> None:
    """Collect the objects that a fit would replace, and marks of changes that are made in place."""
    marks.append(id(value))
    if id(value) in objects:
        return
    objects[id(value)] = value
    children: Any = ()
    if value is None or isinstance(value, int | float | str):
        return
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "f" and value.nbytes <= _MOST_WATCHED_BYTES:
            marks.append(zlib.crc32(value.ravel("K").data))
    elif isinstance(value, list | tuple | dict):
        marks.append(len(value))
        if len(value) <= _MOST_WATCHED_ITEMS:
            children = value.values() if isinstance(value, dict) else value
    elif _is_module(value):
        for tensor in (*value.parameters(), *value.buffers()):
            objects[id(tensor)] = tensor
            marks += id(tensor), 0 if tensor.is_inference() else tensor._version
    elif hasattr(type(value), "transform"):
        attributes = getattr(value, "__dict__", {})
        children = [child for name, child in attributes.items() if name not in _INCIDENTAL]
    for child in children:
        _watch(child, objects, marks)


class Fingerprinter:
    """A function from a model to its fingerprint, which hashes again only after a change."""

    def __init__(self) -> None:
        # The objects are kept so that no new object can take the address of one.
        self._last: tuple[list[int], dict[int, Any], str] = [], {}, ""

    def __call__(self, model: Any) -> str:
        if not (steps := steps_of(model)):
            return "no model"
        objects: dict[int, Any] = {}
        marks: list[int] = []
        for step in steps:
            _watch(step, objects, marks)
        last = self._last
        if marks != last[0]:
            self._last = last = marks, objects, _digest(steps).hex()
        return last[2]
