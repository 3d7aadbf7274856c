"""Convert every tensor in nested containers, and keep the containers' types and all else."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Callable, Hashable, ItemsView, Iterator, Mapping, ValuesView
from types import FunctionType, MappingProxyType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, TypeAlias

from dltypes.casting.rules import is_number
from dltypes.errors import ExchangeError, UsageError, root_cause
from dltypes.exchange import dense, structured
from dltypes.exchange.failures import raise_as_ours
from dltypes.exchange.request import Request, source_of
from dltypes.protocols.tensors import Description, ExchangeAdapter

MAX_DEPTH = 100

_Path: TypeAlias = tuple[Any, ...]
_Visit: TypeAlias = Callable[[Any, ExchangeAdapter, Description], Any]
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_NO_DATA = (*_PLAIN, type, ModuleType, FunctionType)
_ARRAY_PROTOCOLS = ("__array__", "__cuda_array_interface__", "toarray")


def convert(tree: Any, request: Request) -> Any:
    kinds: set[str] = set()

    def note(x: Any, source: ExchangeAdapter, description: Description) -> Any:
        kinds.add(description[1].kind)
        return x

    _map(tree, note, (), ())
    if not kinds and not _is_empty_container(tree):
        raise not_a_tensor(tree)
    request = dataclasses.replace(request, is_nested=True)
    wanted = request.dtype
    converted: dict[Hashable, Any] = {}

    def visit(x: Any, source: ExchangeAdapter, description: Description) -> Any:
        structure, dtype, place = description
        own = request.for_tensor(dtype) if request.casts else request
        # As in `Module.to`, a float type is not meant for the step counters and the masks.
        if wanted and (dtype.kind != wanted.kind if wanted.kind in kinds else not is_number(dtype)):
            own = dataclasses.replace(request, dtype=None)
        key = source.NAME, source.identity(x)
        if key in converted:
            return converted[key]
        if structure == "dense":
            result = dense.convert(x, source, dtype, place, own)
        else:
            result = structured.convert(x, source, description, own)
        if result is not x:
            converted[key] = result
            visited.append(x)
        return result

    visited: list[Any] = []  # A mapping may make its values anew, and their ids must not recur.
    return _map(tree, visit, (), ())[0]


def not_a_tensor(value: Any) -> UsageError:
    hint = "pass a tensor of NumPy, torch, JAX, TensorFlow or ONNX Runtime"
    if isinstance(value, int | float | complex | list | tuple):
        hint = "Python numbers have no dtype: make an array first, with `np.array(x, dtype)`"
    elif hasattr(value, "state_dict"):
        hint = "pass its `state_dict()`, or use `convert_model`"
    elif hasattr(value, "shape") and hasattr(value, "value"):
        hint = "pass its `.value`"
    elif any(hasattr(value, name) for name in _ARRAY_PROTOCOLS):
        hint = "make it a tensor of NumPy, torch, JAX, TensorFlow or ONNX Runtime first"
    return UsageError(f"a {type(value).__name__} is not a tensor or a container of tensors", hint)


def _map(node: Any, visit: _Visit, path: _Path, parents: tuple[Any, ...]) -> tuple[Any, bool]:
    """With whether it changed: the `torch.compile` of 2.8 cannot compare containers' identities."""
    if type(node) in _PLAIN:
        return node, False
    try:
        source = source_of(node)
        if source and (description := source.describe(node)):
            result = visit(node, source, description)
            return result, result is not node
        children = _children(node)
        if children is None and _hides_tensors(node, {}, 0):
            raise not_a_tensor(node)
        if len(parents) > MAX_DEPTH:
            path = path[: len(set(map(id, parents)))]  # Up to where it first repeats.
            raise ExchangeError(f"it contains itself, or is nested over {MAX_DEPTH} levels deep")
    except Exception as error:
        raise_as_ours(error, _shown(path))
    if not children:
        return node, False
    inside = (*parents, node)
    new, is_changed = {}, False
    for key, child in children.items():
        new[key], differs = _map(child, visit, (*path, key), inside)
        is_changed = is_changed or differs
    if not is_changed:
        return node, False
    try:
        return _rebuilt(node, new), True
    except Exception as error:
        plain = "dict" if isinstance(node, Mapping) else "tuple"
        refusal = UsageError(
            f"a {type(node).__name__} cannot be rebuilt with other values: {root_cause(error)}",
            f"make it a plain {plain} first",
        )
        raise_as_ours(refusal, _shown(path))


def _shown(path: _Path) -> str | None:
    return "`" + ".".join(map(str, path)) + "`" if path else None


def _children(node: Any) -> dict[Any, Any] | None:
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True))
    if isinstance(node, (list, tuple, deque, UserList)):  # torch 2.8 cannot compile a union.
        return dict(enumerate(node))
    if isinstance(node, SimpleNamespace):
        return dict(vars(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [
            *(field.name for field in dataclasses.fields(node)),
            *getattr(node, "__dict__", ()),
        ]
        return {name: getattr(node, name) for name in names if hasattr(node, name)}
    return None


def _rebuilt(node: Any, children: dict[Any, Any]) -> Any:
    cls = type(node)
    if cls in (dict, list):  # `torch.compile` cannot follow `copy.copy`.
        return children if cls is dict else list(children.values())
    if isinstance(node, tuple):
        values = children.values()
        return node._make(values) if hasattr(node, "_make") else cls(values)
    # A shallow copy of any other mapping might share its storage with the caller's.
    if isinstance(node, Mapping) and not isinstance(node, dict | UserDict):
        return cls(children)
    try:
        return _updated_copy(node, children)
    except TypeError:
        if not isinstance(node, dict | list):
            raise
        return cls(children if isinstance(node, dict) else children.values())  # It is frozen.


def _updated_copy(node: Any, children: dict[Any, Any]) -> Any:
    result = copy.copy(node)  # With a state dict's `_metadata`, and no call of `__init__`.
    if getattr(node, "__dict__", None) is node:  # A dict whose keys are its attributes.
        object.__setattr__(result, "__dict__", result)
    for key, child in children.items():
        if isinstance(node, dict | UserDict | list | deque | UserList):
            result[key] = child
        else:
            object.__setattr__(result, key, child)
    return result


def _is_empty_container(node: Any) -> bool:
    """Or one of settings alone. A sequence of numbers is more likely meant as a tensor."""
    if isinstance(node, list | tuple):
        return all(_is_empty_container(item) or item is None for item in node)
    return _children(node) is not None


def _hides_tensors(node: Any, seen: dict[int, Any], depth: int) -> bool:
    """Whether an object that cannot be rebuilt is, or holds, something that should be converted."""
    if isinstance(node, _NO_DATA) or id(node) in seen or depth > 6:
        return False
    seen[id(node)] = node  # Kept, so that the id of a temporary does not recur.
    source = source_of(node)
    if (source and source.describe(node)) or any(hasattr(type(node), n) for n in _ARRAY_PROTOCOLS):
        return True
    return any(_hides_tensors(member, seen, depth + 1) for member in _members(node))


def _members(node: Any) -> Iterator[Any]:
    if isinstance(node, dict | MappingProxyType):
        yield from node.values()
    elif isinstance(node, list | tuple | set | frozenset | deque | ValuesView | ItemsView):
        yield from node
    yield from getattr(node, "__dict__", {}).values()
    for cls in type(node).__mro__:
        for name, member in vars(cls).items():  # Slots, and the like in built-in classes.
            if isinstance(member, MemberDescriptorType) and not name.startswith("__"):
                yield getattr(node, name, None)
