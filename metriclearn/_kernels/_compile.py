"""These decorators compile every loop with the same Numba options."""

from collections.abc import Callable
from contextlib import suppress
from pickle import UnpicklingError
from typing import Any, TypeVar, cast

from numba import njit
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])

# These flags let sums vectorise. The full fastmath set would also assume that inf never occurs.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "fastmath": {"reassoc", "contract", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}


# A cache folder can fill up, vanish or turn read-only at any time, and its files can be cut short.
_CACHE_FAULTS = (OSError, EOFError, UnpicklingError)


class _OptionalCache(FunctionCache):
    """This cache only saves time. Where Numba's own would raise, the kernel is compiled."""

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(*_CACHE_FAULTS):
            return super().load_overload(*arguments)

    def save_overload(self, *arguments: Any) -> None:
        with suppress(*_CACHE_FAULTS):
            super().save_overload(*arguments)


def kernel(function: Function) -> Function:
    """Compile on first call, release the GIL, and cache on disk where that is possible."""
    compiled = njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # no cache folder is writable
        compiled._cache = _OptionalCache(function)
    return cast(Function, compiled)


def inlined(function: Function) -> Function:
    """Compile a helper that only kernels call."""
    return cast(Function, njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function))
