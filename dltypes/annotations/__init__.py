"""Check the specs in a function's annotations each time that it is called."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from dltypes.annotations.checker import Checker
from dltypes.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])

SWITCH = "DLTYPES_TYPED"


def typed(function: F) -> F:
    """Hold arguments and results to hints such as `Annotated[torch.Tensor, "float32[batch, d]"]`.

    On a class, this checks its constructor and its own methods.
    With `DLTYPES_TYPED=0` it does nothing.
    """
    if os.environ.get(SWITCH, "").lower() in ("0", "false", "off"):
        return function
    caller = sys._getframe(1)
    scope = {} if caller.f_locals is caller.f_globals else dict(caller.f_locals)
    return cast("F", _wrapped(function, scope))


def _wrapped(function: Any, scope: Mapping[str, Any]) -> Any:
    if isinstance(function, type):
        return _with_checked_methods(function, scope)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_wrapped(function.__func__, scope))
    if not callable(function):
        raise UsageError(
            f"cannot check a {type(function).__name__}", "put `@typed` on the function"
        )
    checker = Checker(function, scope)

    # `tf.function` rewrites the source of these, and of what they call.
    def call(*args: Any, **kwargs: Any) -> Any:
        state = checker.before(args, kwargs)
        return checker.after(state, function(*args, **kwargs))

    async def call_and_await(*args: Any, **kwargs: Any) -> Any:
        state = checker.before(args, kwargs)
        return checker.after(state, await function(*args, **kwargs))

    wrapper = call_and_await if inspect.iscoroutinefunction(function) else call
    # `torch.compile` counts recompilations for each code object, so none may be shared.
    wrapper.__code__ = wrapper.__code__.replace()
    vars(wrapper)["__dltypes_checker__"] = checker
    return functools.update_wrapper(wrapper, function)


def _with_checked_methods(cls: type, scope: Mapping[str, Any]) -> type:
    # A named tuple's `__new__` does not have its module's globals.
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    for name, member in {"__init__": cls.__init__, **vars(cls)}.items():  # type: ignore[misc]
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if inspect.isfunction(function) and not hasattr(function, "__dltypes_checker__"):
            names = ChainMap(dict(scope), module) if name == "__new__" else scope
            checker = Checker(function, names)
            if checker.parameters or checker.result is not None or not checker.is_resolved:
                setattr(cls, name, _wrapped(member, names))
    return cls
