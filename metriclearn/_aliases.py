"""Released spellings of arguments that now have another name."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def keyword_aliases(**aliases: str) -> Callable[[Function], Function]:
    """Make a function also accept each ``old="new"`` keyword, without a warning."""

    def decorate(function: Function) -> Function:
        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            old = {new: keywords.pop(name) for name, new in aliases.items() if name in keywords}
            return function(*arguments, **old, **keywords)

        return cast(Function, call)

    return decorate


def attribute_alias(name: str) -> Any:
    """Return a property that reads and writes the attribute ``name``, without a warning."""
    return property(
        lambda self: getattr(self, name), lambda self, value: setattr(self, name, value)
    )
