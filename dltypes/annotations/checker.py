"""One function's hints, and the check of each call against them."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Mapping
from typing import Any

from dltypes.annotations.matching import Bindings, Unsettled, is_compiling, match
from dltypes.annotations.patterns import Each, Leaf, Pattern, hints_of, pattern_of
from dltypes.errors import DLTypesError, MismatchError

_MAX_REMEMBERED = 256
_Key = tuple[Any, ...]
_Matched = tuple[Bindings, Unsettled]
_REST: dict[object, str] = {
    inspect.Parameter.VAR_POSITIONAL: "positions",
    inspect.Parameter.VAR_KEYWORD: "keywords",
}
_RESOLVING = threading.RLock()


class Checker:
    """Calls repeat the same few types, so it remembers those that passed."""

    def __init__(self, function: Any, scope: Mapping[str, Any]) -> None:
        self.function, self.scope = function, scope
        name = getattr(function, "__qualname__", type(function).__name__)
        self.title = name.rpartition("<locals>.")[2]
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
        # A method's hints are read again for each object, which may give a dim its size.
        if self.is_resolved and "self" not in self.keywords:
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
