"""Read type hints as patterns: where in a value the tensors are, and their specs."""

from __future__ import annotations

import dataclasses
import sys
import types
import typing
from collections.abc import Collection, Mapping
from typing import Annotated, Any, NamedTuple, TypeAlias

from dltypes.annotations import shape_strings
from dltypes.annotations.shape_strings import ShapeHint
from dltypes.core.parse import parse_spec
from dltypes.core.spec import ANY_DTYPE, TensorSpec, Variadic
from dltypes.errors import SpecError, UsageError
from dltypes.symbolic.dim import Dim, Expr, split_linear


class Axis(NamedTuple):
    """`solutions` has, for each symbol that the dim can give, `(name, factor, rest)`."""

    position: int
    dim: Dim
    is_bare: bool
    symbols: tuple[str, ...]
    solutions: tuple[tuple[str, int, Dim], ...]
    may_be_one: bool = False


class Leaf(NamedTuple):
    """A spec, taken apart into plain data, which `torch.compile` can follow."""

    spec: TensorSpec
    classes: tuple[type, ...]
    dtypes: tuple[str, ...]
    # The fewest and the most dims, and the name and place of a `*name`.
    ranks: tuple[int, int]
    span: tuple[str, int] | None
    axes: tuple[Axis, ...]
    # Of a hint of jaxtyping's, whose names and families only describe: the places of the dims
    # that may broadcast, and what the spec could not say.
    is_loose: bool = False
    broadcasts: tuple[int, ...] = ()
    lost: str = ""


class Fields(NamedTuple):
    """By key, by attribute, or by position. Each has its key, and that as a path shows it."""

    access: str
    fields: tuple[tuple[Any, str, Pattern], ...]
    length: int | None = None


class Each(NamedTuple):
    member: Pattern


class Either(NamedTuple):
    """`allows_other` if the hint has a choice with no spec in it, such as None."""

    choices: tuple[Pattern, ...]
    allows_none: bool
    allows_other: bool


class Tree(NamedTuple):
    """jaxtyping's `PyTree`, whose structure only a value shows."""

    member: Pattern


Pattern: TypeAlias = Leaf | Fields | Each | Either | Tree
# Under this name, a scope has the object whose method is read.
INSTANCE = "<self>"


class _Unresolved(type):
    """Stands for a name that does not exist when the code runs, as under `TYPE_CHECKING`."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _Unresolved(name, (), {})

    def __getitem__(cls, item: Any) -> Any:
        dtypes = shape_strings.family_named(cls.__name__)
        if dtypes and isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], str):
            return Annotated[item[0], ShapeHint(dtypes, item[1])]
        return cls


def hints_of(owner: Any, scope: Mapping[str, Any]) -> tuple[dict[str, Any], bool]:
    """Its hints, and whether every name in them exists by now."""
    missing: dict[str, Any] = {}
    while True:
        try:
            names = {**scope, **missing} or None
            return typing.get_type_hints(owner, localns=names, include_extras=True), not missing
        except NameError as error:
            if not error.name or error.name in missing:
                raise _unreadable(error) from None
            missing[error.name] = _Unresolved(error.name, (), {})
        except (AttributeError, SyntaxError, TypeError, ValueError) as error:
            raise _unreadable(error) from None


def _unreadable(error: Exception) -> UsageError:
    return UsageError(f"its annotations cannot be read: {error}", "make each a valid expression")


def leaf_of(
    spec: TensorSpec, classes: tuple[type, ...] = (), broadcasts: Collection[int] = ()
) -> Leaf:
    shape = (Variadic(),) if spec.shape is None else spec.shape
    axes, span, is_after = [], None, False
    for index, dim in enumerate(shape):
        if isinstance(dim, Variadic):
            span, is_after = (dim.name, index) if dim.name else None, True
        elif dim is not None:
            names = tuple(sorted(dim.symbols)) if isinstance(dim, Expr) else ()
            solutions = tuple((n, *parts) for n in names if (parts := split_linear(dim, n)))
            axes.append(
                Axis(
                    index - len(shape) if is_after else index,
                    dim,
                    names == (str(dim),),
                    names,
                    solutions,
                    index in broadcasts,
                )
            )
    ranks = (len(shape) - 1, sys.maxsize) if is_after else (len(shape), len(shape))
    dtypes = () if spec.dtypes == ANY_DTYPE else tuple(sorted(d.name for d in spec.dtypes))
    return Leaf(spec, classes, dtypes, ranks, span, tuple(axes), broadcasts=tuple(broadcasts))


def pattern_of(
    hint: Any, scope: Mapping[str, Any], inside: tuple[type, ...] = ()
) -> Pattern | None:
    """None if the hint has no spec in it."""

    def inner(part: Any) -> Pattern | None:
        return pattern_of(part, scope, inside)

    hint = getattr(hint, "__value__", hint) if type(hint).__name__ == "TypeAliasType" else hint
    if array := shape_strings.array_hint(hint):
        return _annotated(array[0], array[1:], scope)
    if (leaf_hint := shape_strings.tree_leaf_hint(hint)) is not None:
        member = inner(leaf_hint)
        return None if member is None else Tree(member)
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return _annotated(args[0], args[1:], scope) or inner(args[0])
    if origin in (typing.Union, types.UnionType):
        found = [inner(arg) for arg in args if arg is not type(None)]
        choices = tuple(choice for choice in found if choice is not None)
        return Either(choices, len(found) < len(args), None in found) if choices else None
    if origin is tuple and args[-1:] != (...,):
        fields = tuple(
            (i, f"[{i}]", p) for i, arg in enumerate(args) if (p := inner(arg)) is not None
        )
        return Fields("position", fields, len(args)) if fields else None
    # An iterator is left alone: to look at its members would use them up.
    if isinstance(origin, type) and issubclass(origin, Collection) and args:
        member = inner(args[-1] if issubclass(origin, Mapping) else args[0])
        return None if member is None else Each(member)
    return _record(origin or hint, scope, inside)


def _annotated(base: Any, metadata: tuple[Any, ...], scope: Mapping[str, Any]) -> Pattern | None:
    is_union = typing.get_origin(base) in (typing.Union, types.UnionType)
    choices = [typing.get_origin(c) or c for c in (typing.get_args(base) if is_union else [base])]
    kinds = [choice for choice in choices if choice is not type(None)]
    is_open = any(
        kind in (Any, object) or isinstance(kind, _Unresolved) or not isinstance(kind, type)
        for kind in kinds
    )
    # Text on a built-in type is for some other tool.
    is_builtin = not is_open and all(map(_is_builtin, kinds))
    specs, failure = [item for item in metadata if isinstance(item, TensorSpec)], None
    readings = [
        shape_strings.read_hint(item, scope.get(INSTANCE))
        for item in metadata
        if isinstance(item, ShapeHint)
    ]
    specs += [reading.spec for reading in readings]
    for text in (item for item in metadata if isinstance(item, str)):
        try:
            specs.append(parse_spec(text, None))
        except SpecError as error:
            failure = failure or error
    if is_builtin:
        if any(spec.shape is not None for spec in specs) and _has_tensor_class(base):
            raise UsageError(
                f"the spec `{specs[-1]}` is on a {kinds[0].__name__}, which is not a tensor",
                f'put it on the members, as in list[Annotated[Tensor, "{specs[-1]}"]]',
            )
        return None
    if not specs and failure:
        raise failure
    if not specs:
        return None
    classes = () if is_open else tuple(kinds)
    if readings:
        spec, broadcasts, lost = readings[-1]
        leaf = leaf_of(spec, classes, broadcasts)._replace(is_loose=True, lost=lost)
    else:
        leaf = leaf_of(specs[-1], classes)
    return leaf if len(kinds) == len(choices) else Either((leaf,), True, False)


def _is_builtin(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in sys.stdlib_module_names


def _has_tensor_class(hint: Any) -> bool:
    cls = typing.get_origin(hint) or hint
    is_tensor = isinstance(cls, type) and hasattr(cls, "shape") and not _is_builtin(cls)
    return is_tensor or any(map(_has_tensor_class, typing.get_args(hint)))


def _record(cls: Any, scope: Mapping[str, Any], inside: tuple[type, ...]) -> Pattern | None:
    """A dataclass, a named tuple or a TypedDict."""
    if not isinstance(cls, type) or cls in inside:
        return None
    is_dict = issubclass(cls, dict) and hasattr(cls, "__optional_keys__")
    if not (is_dict or dataclasses.is_dataclass(cls) or hasattr(cls, "_fields")):
        return None
    fields = []
    for name, hint in hints_of(cls, scope)[0].items():
        wrapper = typing.get_origin(hint)
        if wrapper in (typing.Required, typing.NotRequired):
            hint = typing.get_args(hint)[0]
        if (found := pattern_of(hint, scope, (*inside, cls))) is None:
            continue
        # With hints that are strings, `__optional_keys__` knows only of `total=False`.
        is_listed = is_dict and name in cls.__optional_keys__  # type: ignore[attr-defined]
        if wrapper is typing.NotRequired or (is_listed and wrapper is not typing.Required):
            found = Either((found,), allows_none=True, allows_other=False)
        fields.append((name, f"[{name!r}]" if is_dict else f".{name}", found))
    return Fields("key" if is_dict else "attribute", tuple(fields)) if fields else None
