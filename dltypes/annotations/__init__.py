"""Check the specs in a function's annotations each time that it is called."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from dltypes.annotations.matching import Bindings, Unsettled, is_compiling, match
from dltypes.annotations.patterns import Each, Leaf, Pattern, hints_of, pattern_of
from dltypes.core.errors import DLTypesError, MismatchError, UsageError

F = TypeVar("F", bound=Callable[..., Any])

SWITCH = "DLTYPES_TYPED"
_MAX_REMEMBERED = 256
_Key = tuple[Any, ...]
_Matched = tuple[Bindings, Unsettled]
_REST: dict[object, str] = {
    inspect.Parameter.VAR_POSITIONAL: "positions",
    inspect.Parameter.VAR_KEYWORD: "keywords",
}
_RESOLVING = threading.RLock()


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


class Checker:
    """Calls repeat the same few types, so it remembers those that passed."""

    def __init__(self, function: Any, scope: Mapping[str, Any]) -> None:
        self.function, self.scope = function, scope
        self.title = getattr(function, "__qualname__", type(function).__name__).rpartition(
            "<locals>."
        )[2]
        self.passed: dict[_Key, tuple[_Matched, set[_Key]]] = {}
        self._read_hints()

    def _read_hints(self, is_last_try: bool = False) -> None:
        try:
            hints, is_resolved = hints_of(inspect.unwrap(self.function), self.scope)
            patterns = {name: pattern_of(hint, self.scope) for name, hint in hints.items()}
        except DLTypesError as error:
            raise error.at(f"{self.title}()") from None
        self.result = patterns.pop("return", None)
        declared = inspect.signature(self.function).parameters.values()
        self.keywords = tuple(
            p.name for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        )
        # The name, the position, and whether it takes all further ones, or all further keywords.
        self.parameters: tuple[tuple[str, int, str, Pattern], ...] = tuple(
            (p.name, sys.maxsize if p.kind is p.KEYWORD_ONLY else i, _REST.get(p.kind, ""), pattern)
            for i, p in enumerate(declared)
            if (pattern := patterns.get(p.name)) is not None
        )
        is_flat = all(isinstance(p, Leaf) and not rest for _, _, rest, p in self.parameters)
        self.places = tuple((name, i) for name, i, _, _ in self.parameters) if is_flat else None
        # Last, since another thread goes ahead as soon as it sees this.
        self.is_resolved = is_resolved or is_last_try
        if self.is_resolved:
            self.scope = {}

    def _resolve(self) -> None:
        with _RESOLVING:
            if not self.is_resolved:
                self._read_hints(is_last_try=True)

    def before(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Matched, set[_Key] | None]:
        if is_compiling():
            return self._match_arguments(args, kwargs), None
        if not self.is_resolved:  # A class that is defined further down exists by now.
            self._resolve()
        if self.places is None:
            return self._match_arguments(args, kwargs), None
        key: _Key = ()
        try:
            for name, position in self.places:
                x = args[position] if position < len(args) else kwargs[name]
                key += (type(x), x.dtype, x.shape)
            state = self.passed.get(key)
        except Exception:  # An argument is left out or no tensor, or its sizes are symbolic.
            return self._match_arguments(args, kwargs), None
        if state is None:
            state = self._match_arguments(args, kwargs), set()
            if len(self.passed) >= _MAX_REMEMBERED:
                self.passed.clear()
            self.passed[key] = state
        return state

    def after(self, state: tuple[_Matched, set[_Key] | None], result: Any) -> Any:
        (bound, unsettled), passed = state
        if self.result is None:
            return result
        key = None
        if passed is not None and isinstance(self.result, Leaf):
            try:
                if (key := (type(result), result.dtype, result.shape)) in passed:
                    return result
            except Exception:
                key = None
        self._match([("the result", self.result, result)], dict(bound), unsettled)
        if passed is not None and key is not None and len(passed) < _MAX_REMEMBERED:
            passed.add(key)
        return result

    before.autograph_info__ = after.autograph_info__ = None  # type: ignore[attr-defined]

    def _match_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Matched:
        entries: list[tuple[str, Pattern, Any]] = []
        for name, position, rest, pattern in self.parameters:
            if rest == "positions":
                entries.append((name, Each(pattern), args[position:]))
            elif rest == "keywords":
                others = {key: x for key, x in kwargs.items() if key not in self.keywords}
                entries.append((name, Each(pattern), others))
            elif position < len(args) or name in kwargs:
                entries.append(
                    (name, pattern, args[position] if position < len(args) else kwargs[name])
                )
        return self._match(entries, {}, ())

    def _match(
        self, entries: list[tuple[str, Pattern, Any]], bound: Bindings, unsettled: Unsettled
    ) -> _Matched:
        try:
            return bound, match(entries, bound, unsettled)
        except MismatchError as error:
            raise error.at(f"{self.title}()") from None
