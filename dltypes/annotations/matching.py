"""Hold values to patterns, with one size for each symbol.

`torch.compile` traces this code, so it keeps to loops, tuples and dicts, and compares sizes with
Python's own operators. There, a comparison of symbolic sizes becomes a guard.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

from dltypes.annotations.patterns import Axis, Each, Either, Fields, Leaf, Pattern, Tree
from dltypes.errors import MismatchError, SpecError
from dltypes.exchange.specs import spec_of
from dltypes.symbolic.dim import Dim, Expr, calls_in, evaluate, substitute

# Where a tensor is, its pattern, its dtype, and its shape if the rank is known.
Argument: TypeAlias = tuple[str, Leaf, str, Any]
# For each symbol and each `*name`: its size or sizes, and the tensor and axis that gave it.
Bindings: TypeAlias = dict[str, tuple[Any, str, int | None]]
# Dims such as `h*w`, whose symbols nothing has given yet.
Unsettled: TypeAlias = tuple[tuple[Argument, Axis], ...]

_NUMBERS = (int, float, complex)


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_compiling())


def match(
    entries: list[tuple[str, Pattern, Any]], bound: Bindings, unsettled: Unsettled = ()
) -> Unsettled:
    """Raises MismatchError, or adds to `bound`. The order of the entries decides nothing."""
    arguments: list[Argument] = []
    for place, pattern, value in entries:
        _collect(place, pattern, value, arguments)
    waiting = list(unsettled)
    for tensor in arguments:
        _, leaf, _, shape = tensor
        if shape is not None:
            _bind_span(tensor, bound)
            waiting += [(tensor, axis) for axis in leaf.axes if _binds(axis, shape[axis.position])]
    # Bare symbols first, so that an error blames the dim that is computed from them.
    waiting = [w for w in waiting if w[1].is_bare] + [w for w in waiting if not w[1].is_bare]
    for _ in range(len(waiting)):
        left = [(tensor, axis) for tensor, axis in waiting if not _settle(tensor, axis, bound)]
        if len(left) in (0, len(waiting)):
            return tuple(left)
        waiting = left
    return ()


def _binds(axis: Axis, size: Any) -> bool:
    return size is not None and (not axis.may_be_one or _differ(size, 1))


def _collect(place: str, pattern: Pattern, value: Any, arguments: list[Argument]) -> None:
    if isinstance(pattern, Leaf):
        # torch.fx traces with no types at all, and a hint such as ArrayLike allows numbers.
        is_number = type(value) in _NUMBERS and isinstance(value, pattern.classes)
        if not is_number and type(value).__name__ != "Proxy":
            arguments.append(_examine(place, pattern, value))
    elif isinstance(pattern, Fields):
        _collect_fields(place, pattern, value, arguments)
    elif isinstance(pattern, Each):
        if isinstance(value, str) or not isinstance(value, Collection) or _is_tensor(value):
            raise MismatchError(f"{place} is {_kind(value)}, not a collection of tensors")
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            _collect(f"{place}[{key!r}]", pattern.member, member, arguments)
    elif isinstance(pattern, Tree):
        return  # Only JAX knows which classes are the nodes of a tree.
    elif value is not None or not pattern.allows_none:
        _collect_either(place, pattern, value, arguments)


def _collect_fields(place: str, pattern: Fields, value: Any, arguments: list[Argument]) -> None:
    if pattern.access == "position":
        if not isinstance(value, (tuple, list)) or len(value) != pattern.length:
            raise MismatchError(f"{place} is {_kind(value)}, not a tuple of {pattern.length}")
    elif pattern.access == "key" and not isinstance(value, Mapping):
        raise MismatchError(f"{place} is {_kind(value)}, not a dict")
    for key, label, field in pattern.fields:
        if pattern.access == "attribute":
            _collect(place + label, field, getattr(value, key, None), arguments)
        else:
            member = value.get(key) if pattern.access == "key" else value[key]
            _collect(place + label, field, member, arguments)


def _collect_either(place: str, pattern: Either, value: Any, arguments: list[Argument]) -> None:
    """The first choice that the value fits by itself."""
    if len(pattern.choices) == 1 and not pattern.allows_other:
        _collect(place, pattern.choices[0], value, arguments)
        return
    failures = []
    for choice in pattern.choices:
        if isinstance(choice, Leaf) and not _is_of_class(value, choice):
            continue
        try:
            match([(place, choice, value)], {})
        except MismatchError as error:
            failures.append(error.message)
        else:
            _collect(place, choice, value, arguments)
            return
    is_meant = _is_tensor(value) or isinstance(value, (tuple, list, dict))
    if failures and (is_meant or not pattern.allows_other):
        raise MismatchError("; or ".join(failures))
    if not pattern.allows_other:
        raise MismatchError(f"{place} is {_kind(value)}, which none of its types allows")


def _is_tensor(value: Any) -> bool:
    return type(value) not in _NUMBERS and hasattr(value, "shape")


def _is_of_class(value: Any, leaf: Leaf) -> bool:
    return isinstance(value, leaf.classes) if leaf.classes else _is_tensor(value)


def _examine(place: str, leaf: Leaf, value: Any) -> Argument:
    if not _is_of_class(value, leaf):
        wanted = " or ".join([_class_name(cls) for cls in leaf.classes]) or "tensor"
        raise MismatchError(f"{place} is {_kind(value)}, not a {wanted} of {leaf.spec}")
    dtype, shape = _type_of(place, value)
    tensor = place, leaf, dtype, shape
    if leaf.dtypes and dtype not in leaf.dtypes:
        raise _mismatch(tensor, "its dtype differs", {})
    if shape is not None and not leaf.ranks[0] <= len(shape) <= leaf.ranks[1]:
        raise _mismatch(tensor, f"it has {len(shape)} dims", {})
    return tensor


def _type_of(place: str, value: Any) -> tuple[str, Any]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor) and not torch.jit.is_tracing():
        name = str(value.dtype).removeprefix("torch.")
        if not name.endswith("_x2") and not value.is_nested:
            return name, tuple(value.shape)
    try:
        spec = spec_of(value)
    except SpecError:
        raise MismatchError(f"{place} is {_kind(value)}, not a tensor") from None
    return spec.dtype_text, spec.shape


def _bind_span(tensor: Argument, bound: Bindings) -> None:
    place, leaf, _, shape = tensor
    if leaf.span is None:
        return
    name, start = f"*{leaf.span[0]}", leaf.span[1]
    sizes = tuple(shape[start : start + len(shape) - leaf.ranks[0]])
    # What all the tensors that have `*#name` broadcast to.
    joint = f"*#{leaf.span[0]}"
    is_fit = True
    if start in leaf.broadcasts:
        both = _broadcast(bound[joint][0], sizes) if joint in bound else sizes
        is_fit = both is not None
        if is_fit:
            bound[joint] = both, place, None
    elif name in bound:
        is_fit = _are_same(bound[name][0], sizes)
    else:
        bound[name] = sizes, place, None
    if is_fit and name in bound and joint in bound:
        is_fit = _are_same(bound[name][0], _broadcast(bound[name][0], bound[joint][0]))
    if not is_fit:
        raise _mismatch(tensor, f"{name} is {list(sizes)} here", bound)


def _are_same(first: tuple[Any, ...], second: tuple[Any, ...] | None) -> bool:
    if second is None or len(first) != len(second):
        return False
    return not any([_differ(a, b) for a, b in zip(first, second)])  # noqa: B905, C419


def _broadcast(first: tuple[Any, ...], second: tuple[Any, ...]) -> tuple[Any, ...] | None:
    padding = len(second) - len(first)
    pairs = list(zip((1,) * padding + first, (1,) * -padding + second))  # noqa: B905
    if any([_differ(a, 1) and _differ(b, 1) and _differ(a, b) for a, b in pairs]):  # noqa: C419
        return None
    return tuple([a if a is None or _differ(a, 1) else b for a, b in pairs])


def _settle(tensor: Argument, axis: Axis, bound: Bindings) -> bool:
    """Bind the dim's one new symbol, and check it. False if it has more, or cannot give it."""
    place, _, _, shape = tensor
    size = shape[axis.position]
    unknown = [name for name in axis.symbols if name not in bound]
    solutions = [solution for solution in axis.solutions if [solution[0]] == unknown]
    if unknown and not solutions:
        return False
    where = axis.position % len(shape)
    for name, factor, rest in solutions:
        if axis.is_bare:
            bound[name] = size, place, where
            return True
        if (offset := _value(rest, bound)) is None:
            return True
        found = (size - offset) // factor
        if _differ(found * factor + offset, size) or (type(found) is int and found < 0):
            raise _mismatch(tensor, f"axis {where} is {size}, which `{axis.dim}` never is", bound)
        bound[name] = found, place, where
        return True
    expected = bound[axis.symbols[0]][0] if axis.is_bare else _value(axis.dim, bound)
    if _differ(expected, size):
        raise _mismatch(tensor, f"axis {where} is {size}, not {expected}", bound)
    return True


def _value(dim: Dim, bound: Bindings) -> Any:
    """None where it divides by zero."""
    sizes = {name: entry[0] for name, entry in bound.items()}
    try:
        is_symbolic = any([isinstance(size, Expr) for size in sizes.values()])  # noqa: C419
        return substitute(dim, sizes) if is_symbolic else evaluate(dim, sizes)
    except ZeroDivisionError:
        return None


def _differ(a: Any, b: Any) -> bool:
    """False where that is not known."""
    if a is None or b is None:
        return False
    if isinstance(a, Expr) or isinstance(b, Expr):
        # Forms with a division may be equal under the tracer's own constraints.
        return a != b and next(calls_in(a - b), None) is None
    if is_compiling():
        shapes = sys.modules["torch"].fx.experimental.symbolic_shapes
        return bool(shapes.guard_or_false(a != b))
    return bool(a != b)


def _mismatch(tensor: Argument, cause: str, bound: Bindings) -> MismatchError:
    place, leaf, dtype, shape = tensor
    dims = ", ".join(["?" if size is None else str(size) for size in shape or ()])
    found = dtype if shape is None else f"{dtype}[{dims}]"
    names = [*leaf.spec.symbols, *([f"*{leaf.span[0]}", f"*#{leaf.span[0]}"] if leaf.span else [])]
    origins = [_origin(name, *bound[name]) for name in names if name in bound]
    return MismatchError(
        f"{place} is {found}, but must be {leaf.spec}: {cause}", "; ".join(origins)
    )


def _origin(name: str, size: Any, place: str, axis: int | None) -> str:
    if axis is None:
        return f"{name} = {list(size) if isinstance(size, tuple) else size} from {place}"
    return f"{name} = {size} from axis {axis} of {place}"


def _class_name(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}".removeprefix("builtins.")


def _kind(value: Any) -> str:
    return "None" if value is None else f"a {_class_name(type(value))}"
