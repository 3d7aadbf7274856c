"""Relax functions and kernels, whose sizes are dltypes' own dims."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from tvm import relax, te, tirx

from dltypes.protocols import Array
from dltypes.symbolic.dim import Dim, Expr, symbol

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: tirx.floordiv,
    ast.Mod: tirx.floormod,
}


@dataclass(frozen=True, eq=False)
class Value:
    expression: Any
    shape: tuple[Dim, ...]
    dtype: str


def long(number: int) -> Any:
    return tirx.IntImm("int64", number)


def extent(dim: Dim, variables: Mapping[str, Any]) -> Any:
    """A dim as a TVM expression."""

    def build(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return long(number)
            case ast.Name(name):
                return variables[name]
            case ast.UnaryOp(ast.USub(), operand):
                return long(0) - build(operand)
            case ast.BinOp(base, ast.Pow(), ast.Constant(int(power))):
                return reduce(operator.mul, [build(base)] * power)
            case ast.BinOp(a, op, b):
                return _OPERATORS[type(op)](build(a), build(b))
            case ast.Call(ast.Name(name), operands):
                return reduce(tirx.Min if name == "min" else tirx.Max, map(build, operands))
        raise ValueError(f"the size `{dim}` has no form in TVM")

    return build(ast.parse(str(dim), mode="eval").body) if isinstance(dim, Expr) else long(int(dim))


class Builder:
    def __init__(self) -> None:
        self.blocks = relax.BlockBuilder()
        # Those of the function that is being built. Relax lets no two functions share one.
        self.variables: dict[str, Any] = {}
        self._measured: dict[Dim, Any] = {}
        self._count = 0

    def unused(self, stem: str) -> str:
        self._count += 1
        return f"_{stem}_{self._count}"

    def sizes(self, shape: Sequence[Dim]) -> Any:
        return relax.ShapeExpr([*map(self._measure, shape)])

    def _measure(self, dim: Dim) -> Any:
        """A compound size gets a variable, as TVM is slow to simplify it in every kernel."""
        if not isinstance(dim, Expr) or dim.symbol:
            return extent(dim, self.variables)
        if dim not in self._measured:
            self._measured[dim] = variable = tirx.Var(self.unused("size"), "int64")
            # A window that does not fit would otherwise ask for a negative amount of memory.
            value = tirx.Max(extent(dim, self.variables), long(0))
            shape = self.blocks.emit(relax.ShapeExpr([value]))
            self.blocks.match_cast(shape, relax.ShapeType([variable]))
        return self._measured[dim]

    def type_of(self, shape: Sequence[Dim], dtype: str) -> Any:
        return relax.TensorType(self.sizes(shape), dtype)

    def array(self, array: Array) -> Value:
        array = np.array(array, order="C")
        if not array.size:  # A library cannot store an empty constant.
            return self.compute(array.shape, lambda size, at: tirx.const(0, array.dtype.name))
        return Value(relax.const(array, array.dtype.name), array.shape, array.dtype.name)

    def emit(self, make: Callable[..., Any], shape: Sequence[Dim], *operands: Value) -> Value:
        """`make` takes a translator of dims, then the operands as TE tensors, and returns one."""
        names = list(self.variables)
        dims = [*{d: None for each in (shape, *(x.shape for x in operands)) for d in each}]

        def kernel(variables: Sequence[Any], sizes: Sequence[Any], *tensors: Any) -> Any:
            own = dict(zip(names, variables, strict=True))
            measured = dict(zip(dims, sizes, strict=True))
            return make(lambda d: measured[d] if d in measured else extent(d, own), *tensors)

        expressions = (x.expression for x in operands)
        result = self.blocks.emit_te(
            kernel, [*self.variables.values()], [*map(self._measure, dims)], *expressions
        )
        return Value(result, tuple(shape), str(result.ty.dtype.dtype))

    def compute(
        self,
        shape: Sequence[Dim],
        element: Callable[..., Any],
        *operands: Value,
        name: str = "each",
    ) -> Value:
        """`element` takes a translator of dims, an index, and the operands."""

        def make(size: Callable[[Dim], Any], *tensors: Any) -> Any:
            return te.compute(
                [*map(size, shape)], lambda *at: element(size, list(at), *tensors), name
            )

        return self.emit(make, shape, *operands)

    def function(
        self,
        name: str,
        symbols: Sequence[str],
        like: Sequence[Value],
        body: Callable[[list[Value]], Any],
        declared: Any = None,
        names: Sequence[str] = (),
    ) -> None:
        """Define a function. One that was `declared` first takes the values of the symbols."""
        outer = self.variables, self._measured
        self.variables, self._measured = {n: tirx.Var(n, "int64") for n in symbols}, {}

        def kind(x: Value) -> Any:
            return relax.TensorType([extent(dim, self.variables) for dim in x.shape], x.dtype)

        try:
            given = [
                Value(relax.Var(own, kind(x)), x.shape, x.dtype)
                for own, x in zip(names or [f"x{i}" for i in range(len(like))], like, strict=True)
            ]
            parameters = [x.expression for x in given]
            if declared is not None:
                sizes = relax.Var("sizes", relax.ShapeType([*self.variables.values()]))
                parameters.insert(0, sizes)
            steps = self._steps(parameters, lambda: body(given))
        finally:
            self.variables, self._measured = outer
        if declared is None:
            function = relax.Function(parameters, steps).with_attr("global_symbol", name)
            self.blocks.add_func(function, name)
        else:
            self.blocks.update_func(declared, relax.Function(parameters, steps, relax.AnyType()))

    def _steps(self, parameters: list[Any], body: Callable[[], Any]) -> Any:
        """The builder's own `function` cannot define one that was declared before."""
        self.blocks.begin_scope(parameters)
        self.blocks._begin_binding_block()
        try:
            result = self.blocks.emit(body())
        finally:
            block = self.blocks._end_block()
            self.blocks.end_scope()
        return self.blocks.normalize(relax.SeqExpr([block], result))

    def declare(self, name: str, count: int) -> Any:
        """A function that may be called before it is defined. It returns a tuple of any type."""
        parameters = [relax.Var(f"x{i}", relax.AnyType()) for i in range(count + 1)]
        empty = relax.Function.create_empty(parameters, relax.AnyType())
        # The builder would take two that look alike for one.
        return self.blocks.add_func(empty.with_attr("declared_as", name), name)

    def arguments(self, sizes: Sequence[Dim], values: Sequence[Value]) -> list[Any]:
        return [self.sizes(sizes), *(x.expression for x in values)]

    def unpacked(self, call: Any, like: Sequence[Value]) -> list[Value]:
        types = relax.TupleType([self.type_of(x.shape, x.dtype) for x in like])
        result = self.blocks.match_cast(self.blocks.emit(call), types)
        items = (self.blocks.emit(relax.TupleGetItem(result, i)) for i in range(len(like)))
        return [Value(item, x.shape, x.dtype) for item, x in zip(items, like, strict=True)]

    @property
    def symbols(self) -> list[Dim]:
        return [symbol(name) for name in self.variables]
