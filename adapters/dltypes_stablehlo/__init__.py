"""Translate a StableHLO module, as `jax.export` and jax2tf write it, to ONNX. It needs jaxlib."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from dltypes.core.ports import axis_symbol
from dltypes.errors import RunError
from dltypes.ir.builder import store
from dltypes.ir.untranslatable import Refusal, as_error
from dltypes.protocols import Array
from dltypes.symbolic.constraint import Constraint, at_least
from dltypes.symbolic.dim import Dim, Expr, split_linear, symbol, symbols_of
from dltypes_stablehlo import rules  # noqa: F401  (importing it registers them)
from dltypes_stablehlo.builder import OPSET, Builder, typed
from dltypes_stablehlo.module import Module, Type
from dltypes_stablehlo.refinement import refine
from dltypes_stablehlo.refusals import for_type
from dltypes_stablehlo.tensor import INT64, Tensor, constant, scalar
from dltypes_stablehlo.walk import Walk

__all__ = ["OPSET", "Input", "Translation", "Weight", "translate"]

_IR_VERSION = 10


@dataclass(frozen=True)
class Input:
    """An argument that becomes an input. A dim is a size, an expression in symbols, or None."""

    name: str
    dtype: np.dtype[Any]
    shape: Sequence[Dim | None]


@dataclass(frozen=True)
class Weight:
    """An argument that becomes an initializer, which shares the array's memory."""

    name: str
    array: Array


@dataclass(frozen=True)
class Translation:
    model: ir.Model
    # What the graph relies on and does not check: the module's shape assertions, and that each
    # convolution and pool has room for a window. An input's dim that was given as None is the
    # symbol `<input>_<axis>`, here and in the model.
    limits: tuple[Constraint, ...]
    # For each input whose values index a table, the number of rows.
    index_limits: Mapping[str, int]


def translate(
    serialized: bytes,
    arguments: Sequence[Input | Weight],
    *,
    platforms: Sequence[str] = ("cpu",),
    kept: Sequence[int] | None = None,
    output_names: Sequence[str] | None = None,
) -> Translation:
    """Translate `Exported.mlir_module_serialized`, or the `module` of an `XlaCallModule`.

    `arguments` are those of the exported function, flat and in order. `kept` has the positions of
    the ones that the module takes (`Exported.module_kept_var_idx`; by default, all). If there are
    several `platforms`, the module first takes an index into them, and the CPU's is passed.
    Raises one RunError that lists everything that cannot be translated.
    """
    module = Module(serialized)
    main = module.function("main")
    inputs = _with_symbols([each for each in arguments if isinstance(each, Input)])
    symbols = {name for each in inputs for dim in each.shape for name in symbols_of(dim)}
    builder = Builder([*symbols, *(each.name for each in arguments), *(output_names or ())])
    walk = Walk(module, builder)
    tensors = _add_inputs(builder, inputs)
    walk.index_inputs |= {x: frozenset([name]) for name, x in tensors.items()}
    passed = [arguments[i] for i in (range(len(arguments)) if kept is None else sorted(kept))]
    # Tokens of ordered effects also come before the function's own arguments.
    extra = int(len(platforms) > 1) + sum("token" in each.element for each in main.types)
    if len(main.types) != extra + len(passed):
        raise RunError(
            f"the module takes {len(main.types) - extra} arguments, and {len(passed)} were given",
            "check the platforms and the kept arguments",
        )
    values = [_platform_index(walk, platforms, declared) for declared in main.types[:extra]]
    for argument, declared in zip(passed, main.types[extra:], strict=True):
        if declared.dtype is None or declared.dtype.kind == "c":
            values.append(_refused(walk, declared, argument.name))
            continue
        x = tensors[argument.name] if isinstance(argument, Input) else _weight(builder, argument)
        values.append(_fitted(argument.name, x, declared))
    results = walk.run(main, values)
    names = output_names or [f"output_{index}" for index in range(len(results))]
    for name in (name for name, x in zip(names, results, strict=True) if x.dtype.kind == "c"):
        _refused(walk, Type("complex", None, ()), name)
    if walk.refusals:
        raise as_error(walk.refusals)
    _add_outputs(builder, results, names)
    model = ir.Model(builder.graph, ir_version=_IR_VERSION, producer_name="dltypes")
    refine(model, walk)
    return Translation(model, tuple(walk.limits), walk.index_limits)


def _with_symbols(inputs: Sequence[Input]) -> list[Input]:
    taken = {name for each in inputs for dim in each.shape for name in symbols_of(dim)}

    def named(name: str, axis: int, dim: Dim | None) -> Dim:
        return symbol(axis_symbol(name, axis, taken)) if dim is None else dim

    return [
        Input(x.name, np.dtype(x.dtype), [named(x.name, *pair) for pair in enumerate(x.shape)])
        for x in inputs
    ]


def _add_inputs(builder: Builder, inputs: Sequence[Input]) -> dict[str, Tensor]:
    tensors, places = {}, []
    for each in inputs:
        shape = tuple(dim for dim in each.shape if dim is not None)
        value = typed(ir.Value(name=each.name), each.dtype, _texts(builder, shape))
        builder.graph.inputs.append(value)
        tensors[each.name] = Tensor(builder, each.dtype, shape, value)
        places += [(value, axis, dim) for axis, dim in enumerate(shape) if isinstance(dim, Expr)]
    for _, _, dim in places:
        builder.assume(at_least(dim, 0))
    _solve_symbols(builder, sorted(places, key=lambda place: place[2].symbol is None))
    return tensors


def _solve_symbols(builder: Builder, places: list[tuple[ir.Value, int, Expr]]) -> None:
    """Compute each symbol from an axis in which it is the only one that is still open."""
    known = builder.scopes[0].symbols
    while open_places := [place for place in places if not builder.in_scope(place[2])]:
        count = len(known)
        for value, axis, dim in open_places:
            names = list(dim.symbols - known.keys())
            if len(names) == 1 and (parts := split_linear(dim, names[0])):
                size = Tensor(builder, INT64, (), builder.measure(value, axis))
                solved = (size - scalar(builder, parts[1])) / parts[0]
                builder.new_symbol(solved.value, names[0])
        if len(known) == count:
            value, _, dim = open_places[0]
            raise RunError(
                f"the symbols in `{dim}` of `{value.name}` do not follow from the inputs' shapes",
                "give that dim a name of its own",
            )


def _platform_index(walk: Walk, platforms: Sequence[str], declared: Type) -> Tensor:
    if declared.dtype is None:
        return _refused(walk, declared, None)
    names = [name.lower() for name in platforms]
    index = names.index("cpu") if "cpu" in names else 0
    return constant(walk.builder, np.array(index, declared.dtype))


def _refused(walk: Walk, declared: Type, place: str | None) -> Tensor:
    error = for_type(declared.element)
    walk.refusals[Refusal(error.what, place, error.hint)] = None
    return walk.stand_in(declared)


def _weight(builder: Builder, weight: Weight) -> Tensor:
    graph, array = builder.graph, weight.array
    is_taken = weight.name in graph.initializers or any(v.name == weight.name for v in graph.inputs)
    name = builder.name(weight.name) if is_taken else weight.name
    graph.register_initializer(value := store(ir.Value(name=name), array))
    return Tensor(builder, array.dtype, array.shape, value)


def _fitted(name: str, x: Tensor, declared: Type) -> Tensor:
    """Give a tensor the sizes that the module fixes, where the caller left them open."""
    if not declared.admits(x.dtype, x.shape):
        wanted = ", ".join("?" if size is None else str(size) for size in declared.shape)
        raise RunError(
            f"`{name}` is given as {x.dtype}{list(x.shape)}, "
            f"but the module takes {declared.dtype}[{wanted}]",
            "give the arguments in the module's order, with its types",
        )
    pairs = zip(x.shape, declared.shape, strict=True)
    shape = tuple(own if size is None else size for own, size in pairs)
    return x if shape == x.shape else Tensor(x.builder, x.dtype, shape, x.value)


def _add_outputs(builder: Builder, results: Sequence[Tensor], names: Sequence[str]) -> None:
    graph = builder.graph
    taken = {*graph.initializers, *(value.name for value in graph.inputs)}
    for x, name in zip(results, names, strict=True):
        value = x.value
        if value.producer() is None or value.is_graph_output():
            (value,) = builder.nodes("Identity", [value], 1)
        value.name = builder.name(name) if name in taken else name
        graph.outputs.append(typed(value, x.dtype, _texts(builder, x.shape)))


def _texts(builder: Builder, shape: Sequence[Dim]) -> list[int | str | None]:
    return [d if isinstance(d, int) else str(d) if builder.is_size(d) else None for d in shape]
