"""Convert models and their values to JSON that refers to a list of arrays, and back."""

import math
from collections.abc import Collection
from functools import partial
from os import PathLike, fspath
from typing import Any

import numpy as np
from scipy import stats

from metriclearn._optional import is_instance
from metriclearn._schema import declared_fields
from metriclearn._typing import Array
from metriclearn.metrics import score_estimator, scorer
from metriclearn.persistence._classes import put_together, saved_name, take_apart
from metriclearn.persistence._container import DTYPES
from metriclearn.persistence._foreign import dump_foreign, load_foreign


def _module_outline(module: Any) -> dict[str, Any]:
    """Describe a module by its weights' shapes and by class names, which are never imported."""
    shapes = {name: list(tensor.shape) for name, tensor in module.state_dict().items()}
    kinds = map(type, module.modules())
    layers = [kind.__name__ for kind in kinds if kind.__module__.startswith("torch.nn.")]
    return {"name": type(module).__name__, "shapes": shapes, "layers": layers}


def _is_distribution(value: Any) -> bool:
    """Say whether this is one of SciPy's frozen distributions, such as ``loguniform(1, 9)``."""
    if not type(value).__module__.startswith("scipy.stats.") or not hasattr(value, "kwds"):
        return False
    return type(value.dist) is type(getattr(stats, value.dist.name, None))


def _is_native(value: Any) -> bool:
    """Say whether a part of a foreign object is ours, or is one that skops cannot store safely."""
    if value is None or isinstance(value, str | int | float):
        return False
    if type(value) is dict:  # skops would read the key False as True
        return any(key is None or isinstance(key, bool | np.bool_ | tuple) for key in value)
    return bool(
        saved_name(value)
        or declared_fields(type(value))
        or _is_distribution(value)
        or isinstance(value, PathLike)
        or (isinstance(value, partial) and value.func is score_estimator)
        or is_instance(value, "pandas", "Index")
        or is_instance(value, "torch", "device")
        or is_instance(value, "torch.nn", "Module")
    )


class Encoder:
    """Turns a model into JSON values, and collects its arrays in ``arrays``."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._models: list[Any] = []

    def encode_model(self, model: Any) -> Any:
        for number, earlier in enumerate(self._models):
            if earlier is model:
                return {"same_as": number}
        if name := saved_name(model):
            parameters, state = (self._encode_each(part) for part in take_apart(model))
            node = {"model": {"class": name, "parameters": parameters, "state": state}}
        elif declared_fields(type(model)):
            raise TypeError(
                f"Cannot save a {type(model).__name__}. A file holds the estimators of "
                "metriclearn, but no subclass of them."
            )
        else:
            content, natives = dump_foreign(model, _is_native)
            node = {"skops": self._encode([np.frombuffer(content, np.uint8), natives])}
        self._models.append(model)
        return node

    def _encode_each(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._encode(value) for name, value in values.items()}

    def _encode(self, value: Any) -> Any:
        match value:
            case np.ma.MaskedArray():
                pass
            case np.ndarray() if value.dtype == object:
                return {"cells": [list(value.shape), self._encode(list(value.flat))]}
            case np.ndarray() if value.dtype.kind == "U":
                return {"strings": value.tolist()}
            case np.ndarray() if value.dtype.name in DTYPES:
                self.arrays.append(value)
                return {"array": len(self.arrays) - 1}
            case np.generic() if value.dtype.kind == "U" or value.dtype.name in DTYPES:
                return self._encode(value.item())
            case float() if not math.isfinite(value):
                return {"float": repr(value)}
            case None | bool() | int() | float() | str():
                return value
            case PathLike():
                return fspath(value)
            case list():
                return [self._encode(item) for item in value]
            case tuple() if not saved_name(value):
                return {"tuple": self._encode(list(value))}
            case dict() if all(isinstance(key, str) for key in value):
                return {"dict": self._encode_each(value)}
            case dict():
                return {"items": [self._encode(list(item)) for item in value.items()]}
            case np.random.RandomState():
                return {"random_state": self._encode(value.get_state())}
            case np.random.Generator() if isinstance(value.bit_generator, np.random.PCG64):
                return {"generator": self._encode(value.bit_generator.state)}
            case partial() if value.func is score_estimator:
                return {"scorer": self._encode(list(value.args))}
            case _ if _is_distribution(value):
                return {"distribution": self._encode([value.dist.name, value.args, value.kwds])}
            case _ if is_instance(value, "pandas", "Index"):
                return self._encode(value.to_numpy())
            case _ if is_instance(value, "torch", "device"):
                return str(value)
            case _ if is_instance(value, "torch.nn", "Module"):
                return {"module": _module_outline(value)}
        return self.encode_model(value)


class Decoder:
    """Rebuilds a model from a file's JSON values and arrays, and the caller's torch modules."""

    def __init__(
        self, version: int, arrays: list[Array], modules: list[Any], trusted: Collection[Any]
    ) -> None:
        self._trusted = trusted
        self._version, self._arrays, self._modules = version, arrays, modules
        self._models: list[Any] = []

    def _decode_each(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self.decode(value) for name, value in values.items()}

    def _supplied_module(self, outline: dict[str, Any]) -> Any:
        outlines = [(_module_outline(module), module) for module in self._modules]
        compared = outline.keys() & {"shapes", "layers"}  # version 1 has no layers
        fitting = [pair for pair in outlines if all(pair[0][k] == outline[k] for k in compared)]
        if not fitting:
            problem = (
                "no module given has its layers, and its weights' names and shapes"
                if outlines
                else "none was given"
            )
            raise ValueError(
                f"The model was built on a torch module of class {outline['name']}, and {problem}. "
                "Pass a new instance as load(path, network=...)."
            )
        chosen = max(fitting, key=lambda pair: pair[0]["name"] == outline["name"])[1]
        # It goes to the back, so that modules which look alike are used in the order given.
        self._modules.sort(key=lambda module: module is chosen)
        return chosen

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        match list(node.items()):
            case [("array", int(number))]:
                return self._arrays[number]
            case [("cells", [shape, list(items)])]:
                return np.fromiter(self.decode(items), object).reshape(shape)
            case [("objects", items)]:
                return np.array(self.decode(items), dtype=object)
            case [("strings", items)]:
                return np.array(items, dtype=str)
            case [("float", "nan" | "inf" | "-inf" as text)]:
                return float(text)
            case [("tuple", items)]:
                return tuple(self.decode(items))
            case [("dict", values)]:
                return self._decode_each(values)
            case [("items", items)]:
                return dict(self.decode(items))
            case [("scorer", [str(name), options])]:
                return scorer(name, **self.decode(options))
            case [("distribution", [str(name), arguments, options])] if isinstance(
                family := getattr(stats, name, None), stats.rv_continuous | stats.rv_discrete
            ):
                return family(*self.decode(arguments), **self.decode(options))
            case [("skops", [content, natives])]:
                archive = self.decode(content).tobytes()
                self._models.append(load_foreign(archive, self.decode(natives), self._trusted))
                return self._models[-1]
            case [("random_state", state)]:
                legacy = np.random.RandomState()
                legacy.set_state(self.decode(state))
                return legacy
            case [("generator", state)]:
                bits = np.random.PCG64()
                bits.state = self.decode(state)
                return np.random.Generator(bits)
            case [("module", outline)]:
                return self._supplied_module(outline)
            case [("same_as", int(number))]:
                return self._models[number]
            case [("model", {"class": name, "parameters": parameters, "state": state})]:
                parts = self._decode_each(parameters), self._decode_each(state)
                self._models.append(put_together(self._version, name, *parts))
                return self._models[-1]
        raise KeyError(list(node)[:3])
