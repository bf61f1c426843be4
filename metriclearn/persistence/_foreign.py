"""Hand the estimators and values of other libraries to skops, and decide what a file may name."""

import io
import pickle
import pkgutil
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from inspect import isfunction
from numbers import Number
from typing import Any

import numpy as np
from scipy import sparse

# What a file may name besides skops's own defaults. A file can also call these with arguments of
# its choice, so none may import, evaluate or fit anything. SciPy's distributions evaluate source
# when their state is set, and functools.partial would let a file choose a scorer's arguments.
_TRUSTED_CLASSES = re.compile(
    r"sklearn\.(?!callback|datasets|externals|utils|conftest|_build_utils|.*\btests\b).*"
    r"|sklearn\.utils\._(bunch|metadata_requests)\.\w+"
    r"|numpy\.(dtype|number|integer|floating)"
    r"|scipy\.sparse\._(csr|csc|coo)\.\w+"
    r"|scipy\.interpolate\._bsplines\.BSpline|scipy\.interpolate\._interpolate\.interp1d"
    r"|builtins\.(object|range|frozenset|NoneType)|datetime\.(date|datetime|timedelta|timezone)"
    r"|metriclearn\.base\.MahalanobisDistance"
)
_TRUSTED_FUNCTIONS = re.compile(
    r"sklearn\.metrics\.(_classification|_ranking|_regression|cluster\._\w+)\.[a-z]\w*"
    r"_(score|error|loss|deviance|corrcoef|ratios)"
    r"|sklearn\.feature_selection\.\w+\.(chi2|f_classif|[fr]_regression|mutual_info_\w+)"
    r"|sklearn\.cluster\._kmeans\._kmeans_single_(elkan|lloyd)"
    r"|scipy\._lib\.array_api_compat\.numpy\._aliases\.asarray"
    r"|numpy\.(asarray|max|mean|median|min|nan_to_num|ravel|squeeze)"
)
_slot_values: ContextVar[list[Any]] = ContextVar("slot_values")


class Slot:
    """A placeholder for a value that our own format stores. On load, it becomes that value."""

    number: int

    def __new__(cls, number: int) -> Any:
        if (values := _slot_values.get(None)) is not None:
            return values[number]
        slot = super().__new__(cls)
        slot.number = number
        return slot

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Slot, (self.number,)


def _name_of(named: Any) -> str:
    return named if isinstance(named, str) else f"{named.__module__}.{named.__name__}"


def _is_trusted(name: str) -> bool:
    """The name is matched before anything is imported, and must be where its object is defined."""
    if name == _name_of(Slot) or _TRUSTED_FUNCTIONS.fullmatch(name):
        return True
    if not _TRUSTED_CLASSES.fullmatch(name):
        return False
    try:
        named = pkgutil.resolve_name(":".join(name.rsplit(".", 1)))
    except (ImportError, AttributeError, ValueError):
        return False
    return isinstance(named, type) and named.__module__.split(".")[0] == name.split(".")[0]


def _with_slots(value: Any, is_native: Callable[[Any], bool]) -> tuple[Any, list[Any]]:
    """Copy an object with a Slot for each native value in it. The pickle never leaves memory."""
    natives: list[Any] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            if part is value or not is_native(part):
                return None
            natives.append(part)
            return len(natives) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Slot:
            return Slot(number)

    Pickler(buffer := io.BytesIO()).dump(value)
    buffer.seek(0)
    return Unpickler(buffer).load(), natives


def _build(content: bytes, natives: list[Any], names: list[str]) -> Any:
    token = _slot_values.set(natives)
    try:
        return import_module("skops.io").loads(content, trusted=names)
    finally:
        _slot_values.reset(token)


def _is_same(first: Any, second: Any, seen: dict[tuple[int, int], Any]) -> bool:
    """Compare two objects by what pickle would keep of them."""
    if first is second or (key := (id(first), id(second))) in seen:
        return True
    seen[key] = first, second  # which ends cycles, and keeps the two addresses in use
    if isinstance(first, str | bytes | Number | np.generic | set | frozenset):
        return bool(first == second or (first != first and second != second))
    if type(first) is not type(second) or isinstance(first, type | np.ufunc) or isfunction(first):
        return False
    if sparse.issparse(first):
        sides = [[side.shape, *sparse.find(side)] for side in (first, second)]
    elif isinstance(first, np.random.BitGenerator):  # whose seed does not matter
        sides = [[first.state], [second.state]]
    elif isinstance(first, np.ndarray):
        if first.shape != second.shape or first.dtype != second.dtype:
            return False
        if first.dtype.kind in "biufmM":
            return np.array_equal(first, second, equal_nan=True)
        sides = [side.ravel().tolist() for side in (first, second)]
    elif type(first) in (list, tuple):
        sides = [first, second]
    elif type(first) is dict:
        sides = [[len(side), *(side.get(name, ...) for name in first)] for side in (first, second)]
    else:
        parts = [side.__reduce_ex__(4) for side in (first, second)]
        sides = [[list(p) if isinstance(p, Iterator) else p for p in side] for side in parts]
    return len(sides[0]) == len(sides[1]) and all(map(partial(_is_same, seen=seen), *sides))


def dump_foreign(value: Any, is_native: Callable[[Any], bool]) -> tuple[bytes, list[Any]]:
    """Return a skops archive of an object, and the native values that were left out of it."""
    skops = import_module("skops.io")  # which takes a second, so it waits until it is needed
    try:
        shell, natives = _with_slots(value, is_native)
        names = skops.get_untrusted_types(data=(content := skops.dumps(shell)))
        if not _is_same(value, _build(content, natives, names), {}):
            raise ValueError("it would be read back with other contents.")
    except Exception as error:
        raise TypeError(
            f"Cannot save a {type(value).__name__}, which holds a lambda, a local class or "
            f"something else that skops does not support: {error}"
        ) from error
    if unknown := [name for name in names if not _is_trusted(name)]:
        warnings.warn(
            f"The file names code that it does not hold. Read it by load(path, trusted={unknown}).",
            stacklevel=2,
        )
    return content, natives


def load_foreign(content: bytes, natives: list[Any], trusted: Collection[Any]) -> Any:
    """Rebuild an object from its archive, if all that it names is trusted."""
    names, vouched = (
        import_module("skops.io").get_untrusted_types(data=content),
        map(_name_of, trusted),
    )
    if unknown := sorted(name for name in set(names) - set(vouched) if not _is_trusted(name)):
        raise ValueError(
            f"The file names classes or functions that are not trusted: {unknown}. Loading imports "
            "them and may call them. If you know them to be safe, pass them as "
            "load(path, trusted=[...])."
        )
    return _build(content, natives, names)
