"""Specs to and from `torch.export`'s dynamic shapes. The example tensors carry the rest."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from dltypes.core.ports import Port, Ports, map_specs, nest
from dltypes.core.signature import Signature, limits_on_inputs
from dltypes.core.spec import TensorSpec
from dltypes.core.translate import check_extras, ranked_dims, warn_lost_limits
from dltypes.errors import warn_lost
from dltypes.formats.torch.program import UNBOUNDED
from dltypes.symbolic.constraint import (
    Constraint,
    at_least,
    at_most,
    bounds,
    conjuncts,
    divisor_of,
    simple_bound,
    substituted,
)
from dltypes.symbolic.dim import Dim, Expr, split_linear, substitute, symbol
from dltypes.symbolic.expression import is_symbol_name, parse_dim

_TARGET = "torch.export's dynamic shapes"


def spec_to_native(spec: TensorSpec, name: str | None, mode: str) -> Any:
    return inputs_to_native(Signature(Ports([Port(("x",), spec)])), mode)["x"]


def inputs_to_native(signature: Signature, mode: str) -> Any:
    limits = limits_on_inputs(signature, [*signature.constraints, *signature.assumed])
    # torch states `h % 16 == 0` by deriving h from another dim.
    steps = dict(filter(None, map(divisor_of, limits)))
    derived: dict[str, Dim] = {name: step * symbol(f"_{name}") for name, step in steps.items()}
    limits = list(conjuncts(substituted(limit, derived) for limit in limits))
    warn_lost_limits((limit for limit in limits if simple_bound(limit) is None), _TARGET)
    ranges = bounds([*limits, *_implied_by_dims(signature, derived)])
    roots: dict[str, Any] = {}

    def native(dim: Dim | None) -> Any:
        if dim is None or isinstance(dim, int):
            return torch.export.Dim.DYNAMIC if dim is None else None
        dim = substitute(dim, derived)
        name = min(dim.symbols) if isinstance(dim, Expr) else ""
        match split_linear(dim, name):
            case (factor, int(offset)) if factor > 0:
                low, high = ranges.get(name, (None, None))
                if (low := max(low or 0, 0)) == high:
                    return None
                root = roots.setdefault(name, torch.export.Dim(name, min=low or None, max=high))
                scaled = root if factor == 1 else factor * root
                return scaled + offset if offset else scaled
        warn_lost(f"the dim `{dim}`, only `a*n + b`; it becomes an unnamed dynamic dim", _TARGET)
        return torch.export.Dim.DYNAMIC

    def shape(spec: TensorSpec) -> dict[int, Any]:
        check_extras(spec, _TARGET)
        dims = enumerate(map(native, ranked_dims(spec, _TARGET)))
        return {axis: dim for axis, dim in dims if dim is not None}

    shapes = nest((port.path, shape(port.spec)) for port in signature.inputs.entries)
    by_name = all(port.named for port in signature.inputs.entries)
    return shapes if by_name else tuple(shapes.values())


def _implied_by_dims(signature: Signature, derived: Mapping[str, Dim]) -> Iterator[Constraint]:
    """For a dim such as `n - 3`, torch needs the minimum of n stated, and fails with no maximum."""
    stated = (dim for spec in signature.inputs.values() for dim in spec.shape or ())
    for size in (substitute(dim, derived) for dim in stated if isinstance(dim, Expr)):
        is_size = at_least(size, 0)
        yield is_size
        match simple_bound(is_size):
            case (name, int(low), _) if low > 0:
                yield at_most(symbol(name), 2 * UNBOUNDED)


def with_dynamic_shapes(
    examples: Signature, dynamic_shapes: Any, arguments: Sequence[str | int] | None = None
) -> Signature:
    """Replace the sizes that `dynamic_shapes` marks. `arguments` gives the order of a tuple."""
    order = list(arguments or dict.fromkeys(port.path[0] for port in examples.inputs.entries))
    limits: list[Constraint] = []

    def read(mark: Any, size: Any) -> Any:
        if mark is None or isinstance(mark, int) or mark is torch.export.Dim.STATIC:
            return size
        root = getattr(mark, "root", mark)
        if not isinstance(root, torch.export.Dim) or not is_symbol_name(root.__name__):
            return None
        name = symbol(root.__name__)
        limits.extend([at_least(name, int(root.min))] if root.min > 0 else [])
        limits.extend([at_most(name, int(root.max))] if root.max < UNBOUNDED else [])
        return name if root is mark else parse_dim(str(mark.fn(sympy.Symbol(root.__name__))))

    def rewrite(port: Port) -> TensorSpec:
        head, *rest = port.path
        marks = dynamic_shapes
        for key in (head if isinstance(marks, Mapping) else order.index(head), *rest):
            marks = _item(marks, key)
        sizes = port.spec.shape or ()
        by_axis = [_item(marks, i) or _item(marks, i - len(sizes)) for i in range(len(sizes))]
        return replace(port.spec, shape=tuple(map(read, by_axis, sizes)))

    inputs = map_specs(examples.inputs, rewrite)
    return replace(examples, inputs=inputs, constraints=conjuncts(limits))


def _item(container: Any, key: str | int) -> Any:
    if isinstance(container, Mapping):
        return container.get(key)
    if isinstance(container, list | tuple) and isinstance(key, int) and 0 <= key < len(container):
        return container[key]
    return getattr(container, key, None) if isinstance(key, str) else None
