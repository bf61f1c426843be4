"""Convert models and their values to JSON that refers to a list of arrays, and back."""

import math
import sys
from os import PathLike, fspath
from typing import Any

import numpy as np

from metriclearn._typing import Array
from metriclearn.persistence._classes import MODULES, is_savable, put_together, take_apart
from metriclearn.persistence._container import DTYPES


def _module_outline(module: Any) -> dict[str, Any]:
    """Describe a module by its weights' shapes and by class names, which are never imported."""
    shapes = {name: list(tensor.shape) for name, tensor in module.state_dict().items()}
    kinds = map(type, module.modules())
    layers = [kind.__name__ for kind in kinds if kind.__module__.startswith("torch.nn.")]
    return {"name": type(module).__name__, "shapes": shapes, "layers": layers}


class Encoder:
    """Turns a model into JSON values, and collects its arrays in ``arrays``."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self._models: list[Any] = []

    def encode_model(self, model: Any) -> Any:
        for number, earlier in enumerate(self._models):
            if earlier is model:
                return {"same_as": number}
        if not is_savable(model):
            raise TypeError(
                f"Cannot save a {type(model).__name__}. A file holds the estimators of metriclearn "
                f"and these classes, but no subclass: {', '.join(MODULES)}."
            )
        parameters, state = (self._encode_each(part) for part in take_apart(model))
        self._models.append(model)
        return {"model": {"class": type(model).__name__, "parameters": parameters, "state": state}}

    def _encode_each(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self._encode(value) for name, value in values.items()}

    def _encode_array(self, array: Array) -> Any:
        if array.dtype.kind in "OU":
            kind = "objects" if array.dtype == object else "strings"
            return {kind: self._encode(array.tolist())}
        if array.dtype.name not in DTYPES:
            raise TypeError(f"Cannot save an array of {array.dtype}.")
        self.arrays.append(array)
        return {"array": len(self.arrays) - 1}

    def _encode(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        match value:
            case np.ndarray():
                return self._encode_array(value)
            case np.generic():
                return self._encode(value.item())
            case float() if not math.isfinite(value):
                return {"float": repr(value)}
            case None | bool() | int() | float() | str():
                return value
            case PathLike():
                return fspath(value)
            case list():
                return [self._encode(item) for item in value]
            case tuple() if not is_savable(value):
                return {"tuple": self._encode(list(value))}
            case dict():
                return {"dict": self._encode_each(value)}
            case np.random.RandomState():
                return {"random_state": self._encode(value.get_state())}
            case np.random.Generator() if isinstance(value.bit_generator, np.random.PCG64):
                return {"generator": self._encode(value.bit_generator.state)}
            case _ if torch and isinstance(value, torch.device):
                return str(value)
            case _ if torch and isinstance(value, torch.nn.Module):
                return {"module": _module_outline(value)}
        return self.encode_model(value)


class Decoder:
    """Rebuilds a model from a file's JSON values and arrays, and the caller's torch modules."""

    def __init__(self, version: int, arrays: list[Array], modules: list[Any]) -> None:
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
