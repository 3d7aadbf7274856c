"""The primitives of the ONNX lowering, as TVM kernels. A size is one of dltypes' own dims."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
from tvm import relax, te, tirx, topi
from tvm.ir.expr import StringImm

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.identifiers import identifiers
from dltypes.core.signature import Signature, input_domain, name_anonymous_dims
from dltypes.errors import RunError
from dltypes.lowering.primitives import Flat, Unsupported
from dltypes.protocols import Array
from dltypes.symbolic.constraint import at_least
from dltypes.symbolic.dim import Dim, Expr, maximum, minimum, symbol
from dltypes.symbolic.solve import prove
from dltypes_tvm import flow, scalars
from dltypes_tvm.builder import Builder, Value, long
from dltypes_tvm.scheduling import SUMMED, scheduled


def _at(tensor: Any, index: Sequence[Any]) -> Any:
    return tensor(*index)


def _replaced(items: Sequence[Any], axis: int, *new: Any) -> list[Any]:
    return [*items[:axis], *new, *items[axis + 1 :]]


def _over(size: Any) -> Any:
    return te.reduce_axis((long(0), size))


def _einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """For each operand and for the result, a label for each axis."""
    left, right = equation.split("->")
    terms = left.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]

    def labels(term: str, count: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(str(i) for i in range(-count, 0) if dots), *after]

    return [*map(labels, terms, hidden)], labels(right, max(hidden))


class TVMPrimitives(Builder):
    is_channels_last, convolves_volumes, multiplies_integers = False, True, True

    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self.fused: dict[str, Callable[..., Any]] = {"require": self._require}
        self._signature = name_anonymous_dims(signature)
        domain = input_domain(self._signature, with_assumed=False)
        self._proves = cache(lambda claim: prove(claim, domain).status == "proved")

    def main(self, body: Callable[[Flat], Flat]) -> None:
        specs = self._signature.inputs
        alone = [d.symbol for s in specs.values() for d in s.shape or () if isinstance(d, Expr)]
        symbols, inputs = dict.fromkeys(filter(None, alone)), []

        def bound(dim: Any) -> Dim:
            """Relax learns a symbol only from an axis that is just that symbol."""
            if not isinstance(dim, Expr) or dim.symbols <= set(alone):
                return dim  # type: ignore[no-any-return]
            symbols[name := self.unused("size")] = None
            return symbol(name)

        for name, spec in specs.items():
            if spec.rank is None or spec.dtype is None:
                raise RunError(f"the rank of `{name}` is not known", "state it with --input")
            inputs.append(Value(None, tuple(map(bound, spec.shape or ())), spec.dtype.name))

        def packed(given: list[Value]) -> Any:
            return relax.Tuple([x.expression for x in body(given)])

        self.function("main", list(symbols), inputs, packed, names=identifiers(specs))

    def module(self) -> Any:
        return scheduled(self.blocks.get())

    def _require(self, x: Value, holds: Value, fault: str) -> Value:
        """The result is computed from the assertion's, which puts that first and keeps it."""

        def least(size: Any, at: Any, flags: Any) -> Any:
            ks = [_over(size(dim)) for dim in holds.shape]
            flag = flags(*ks).astype("int8")
            return te.min(flag, ks) if ks else flag

        def assertion(given: Any, made: Any) -> Any:
            is_true = tirx.BufferLoad(given[0], []) > 0
            # TVM's Python signature names the first two the other way round.
            test = tirx.AssertStmt(is_true, StringImm("ValueError"), [StringImm(fault)])
            return tirx.SeqStmt([test, tirx.BufferStore(made[0], tirx.const(1, "int8"), [])])

        flag = self.compute([], least, holds)
        one = self.emit(lambda size, a: te.extern([()], [a], assertion, "require"), [], flag)
        return self._map(lambda a, b: a * b.astype(x.dtype), x, one)

    def is_at_least(self, a: Dim, b: Dim) -> bool:
        gap = a - b
        return gap >= 0 if isinstance(gap, int) else self._proves(at_least(gap, 0))

    def is_same(self, a: Dim, b: Dim) -> bool:
        return self.is_at_least(a, b) and self.is_at_least(b, a)

    def smaller(self, a: Dim, b: Dim) -> Dim:
        return minimum(a, b)

    def larger(self, a: Dim, b: Dim) -> Dim:
        return maximum(a, b)

    def constant(self, array: Array, dtype: DType) -> Value:
        return self.array(np.asarray(array, dtype.name))

    def from_size(self, size: Dim, dtype: DType) -> Value:
        return self.compute([], lambda extent, at: extent(size).astype(dtype.name))

    def is_traced(self, x: Any) -> bool:
        return True

    def read(self, x: Any) -> None:
        return None

    def sizes_in(self, x: Any) -> None:
        return None

    def shape(self, x: Value) -> tuple[Dim, ...]:
        return x.shape

    def dtype(self, x: Value) -> DType:
        return DTYPES[x.dtype]

    def refine(self, x: Value, dims: Sequence[int | None]) -> None:
        pass

    def _common(self, *shapes: Sequence[Dim]) -> list[Dim]:
        def common(a: Dim, b: Dim) -> Dim:
            if a == 1 or b == 1:
                return b if a == 1 else a
            if isinstance(a, int) or isinstance(b, int):
                return a if isinstance(a, int) else b
            return a if self.is_at_least(a, b) else b if self.is_at_least(b, a) else maximum(a, b)

        rank = max(map(len, shapes))
        columns = zip(*([*[1] * (rank - len(s)), *s] for s in shapes), strict=True)
        return [reduce(common, column) for column in columns]

    def _spread(self, own: Sequence[Dim], shape: Sequence[Dim], at: Any, size: Any) -> list[Any]:
        """The index into an operand that is broadcast. A symbolic size may turn out to be 1."""
        skipped = len(shape) - len(own)
        return [
            long(0) if dim == 1 else i if dim == whole else tirx.Min(i, size(dim) - 1)
            for dim, whole, i in zip(own, shape[skipped:], at[skipped:], strict=True)
        ]

    def _map(self, function: Callable[..., Any], *operands: Value, shape: Any = None) -> Value:
        shape = self._common(*(x.shape for x in operands)) if shape is None else shape

        def element(size: Any, at: Any, *tensors: Any) -> Any:
            places = (self._spread(x.shape, shape, at, size) for x in operands)
            return function(*map(_at, tensors, places))

        return self.compute(shape, element, *operands)

    def unary(self, x: Value, name: str) -> Value:
        return self._map(scalars.function(name, x.dtype), x)

    def binary(self, a: Value, b: Value, name: str) -> Value:
        return self._map(scalars.function(name, a.dtype), a, b)

    def where(self, condition: Value, a: Value, b: Value) -> Value:
        return self._map(tirx.Select, condition, a, b)

    def cast(self, x: Value, dtype: DType) -> Value:
        if dtype.kind == "bool":
            return self._map(lambda a: tirx.Not(tirx.EQ(a, tirx.const(0, x.dtype))), x)
        return self._map(lambda a: a.astype(dtype.name), x)

    def view(self, x: Value, dtype: DType) -> Value:
        return self._map(lambda a: tirx.reinterpret(dtype.name, a), x)

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        shape = [dim if isinstance(dim, Expr) else int(dim) for dim in shape]
        if -1 in shape:
            left, divisors = list(x.shape), []
            for dim in shape:
                if dim in left:
                    left.remove(dim)
                elif dim != -1:
                    divisors.append(dim)
            shape[shape.index(-1)] = math.prod(left) // math.prod(divisors)
        if tuple(shape) == x.shape:
            return x
        # Relax's own op refuses sizes whose products it cannot prove equal. This checks as it runs.
        kind = self.type_of(shape, x.dtype)
        view = relax.call_pure_packed(
            "vm.builtin.reshape", x.expression, self.sizes(shape), ty_args=kind
        )
        return Value(self.blocks.emit(view), tuple(shape), x.dtype)

    def broadcast(self, x: Value, shape: Sequence[Dim]) -> Value:
        return self._map(lambda a: a, x, shape=shape)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        shape, back = [x.shape[axis] for axis in order], np.argsort(order)
        return self.compute(shape, lambda size, at, a: a(*(at[axis] for axis in back)), x)

    def concat(self, *parts: Value, axis: int) -> Value:
        ends = [sum(x.shape[axis] for x in parts[: i + 1]) for i in range(len(parts))]

        def element(size: Any, at: Any, *tensors: Any) -> Any:
            *earlier, result = (
                tensor(*_replaced(at, axis, at[axis] - size(start)))
                for tensor, start in zip(tensors, [0, *ends], strict=False)
            )
            for own, end in reversed([*zip(earlier, ends, strict=False)]):
                result = te.if_then_else(at[axis] < size(end), own, result)
            return result

        return self.compute(_replaced(parts[0].shape, axis, ends[-1]), element, *parts)

    def slice(self, x: Value, axis: int, start: Dim, stop: Dim, step: int) -> Value:
        return self.compute(
            _replaced(x.shape, axis, (stop - start + step - 1) // step),
            lambda size, at, a: a(*_replaced(at, axis, size(start) + at[axis] * step)),
            x,
        )

    def flip(self, x: Value, axis: int) -> Value:
        last = x.shape[axis] - 1
        return self.compute(
            x.shape, lambda size, at, a: a(*_replaced(at, axis, size(last) - at[axis])), x
        )

    def pad(self, x: Value, widths: Sequence[tuple[Dim, Dim]], value: float) -> Value:
        def element(size: Any, at: Any, a: Any) -> Any:
            inner = [i - size(before) for i, (before, _) in zip(at, widths, strict=True)]
            padded = [axis for axis, pair in enumerate(widths) if tuple(pair) != (0, 0)]
            inside = [tirx.all(inner[i] >= 0, inner[i] < size(x.shape[i])) for i in padded]
            fill = tirx.const(np.array(value).astype(x.dtype).item(), x.dtype)
            return te.if_then_else(tirx.all(*inside), a(*inner), fill) if inside else a(*inner)

        shape = [dim + before + after for dim, (before, after) in zip(x.shape, widths, strict=True)]
        return self.compute(shape, element, x)

    def take(self, x: Value, indices: Value, axis: int) -> Value:
        end = axis + len(indices.shape)

        def element(size: Any, at: Any, a: Any, rows: Any) -> Any:
            # A model's own indices were checked. One that comes from a NaN may still be outside.
            row = tirx.Max(tirx.Min(rows(*at[axis:end]), size(x.shape[axis]) - 1), long(0))
            return a(*at[:axis], row, *at[end:])

        return self.compute(_replaced(x.shape, axis, *indices.shape), element, x, indices)

    def scatter(self, x: Value, rows: Value, updates: Value, how: str) -> Value:
        def last(size: Any, at: Any, places: Any) -> Any:
            k = _over(size(rows.shape[0]))
            return te.max(tirx.Select(tirx.EQ(places(k), at[0]), k.var, long(-1)), k)

        def replaced(size: Any, at: Any, a: Any, new: Any, source: Any) -> Any:
            return te.if_then_else(source(at[0]) >= 0, new(source(at[0]), *at[1:]), a(*at))

        def gathered(size: Any, at: Any, a: Any, places: Any, new: Any) -> Any:
            k, kind = _over(size(rows.shape[0])), {"add": "sum", "mul": "prod"}.get(how, how)
            neutral = a(*at) if how == kind else tirx.const(int(how == "mul"), x.dtype)
            item = tirx.Select(tirx.EQ(places(k), at[0]), new(k, *at[1:]), neutral)
            return scalars.reducer(kind, x.dtype)(item, k)

        if how == "none":
            sources = self.compute(x.shape[:1], last, rows)
            return self.compute(x.shape, replaced, x, updates, sources)
        name = {"mul": "multiply", "max": "maximum", "min": "minimum"}.get(how, how)
        return self.binary(x, self.compute(x.shape, gathered, x, rows, updates), name)

    def arange(self, count: Dim) -> Value:
        return self.compute([count], lambda size, at: at[0].astype("int64"))

    def nonzero(self, x: Value) -> Value:
        raise Unsupported("its shape depends on the values of a tensor")

    def reduce(self, x: Value, name: str, axes: Sequence[int]) -> Value:
        if x.dtype == "float16":
            wide = self.reduce(self.cast(x, DTYPES["float32"]), name, axes)
            return self.cast(wide, DTYPES["float16"])
        if name == "mean":
            count = self.from_size(math.prod(x.shape[axis] for axis in axes), self.dtype(x))
            return self.binary(self.reduce(x, "sum", axes), count, "divide")

        def element(size: Any, at: Any, a: Any) -> Any:
            ks = {axis: _over(size(x.shape[axis])) for axis in axes}
            reducer = scalars.reducer(name, x.dtype)
            return reducer(a(*(ks.get(axis, i) for axis, i in enumerate(at))), [*ks.values()])

        return self.compute([1 if i in axes else dim for i, dim in enumerate(x.shape)], element, x)

    def argmax(self, x: Value, axis: int) -> Value:
        def element(size: Any, at: Any, a: Any, top: Any) -> Any:
            k = _over(size(x.shape[axis]))
            own, best = a(*at[:axis], k, *at[axis:]), top(*at[:axis], long(0), *at[axis:])
            is_best = tirx.any(tirx.EQ(own, best), scalars.function("isnan", x.dtype)(own))
            return te.min(tirx.Select(is_best, k.var, size(x.shape[axis]) - 1), k)

        return self.compute(_replaced(x.shape, axis), element, x, self.reduce(x, "max", [axis]))

    def accumulate(self, x: Value, name: str, axis: int) -> Value:
        return self.emit(lambda size, a: getattr(topi, f"cum{name}")(a, axis), x.shape, x)

    def top_indices(self, x: Value, count: Dim) -> Value:
        if x.dtype == "uint64":  # Flipping the top bit keeps the order.
            x = self.binary(x, self.array(np.array(1 << 63, np.uint64)), "bitwise_xor")
        if self.dtype(x).kind == "integer":  # TVM sorts no other integers than int32 and int64.
            x = self.cast(x, DTYPES["int64"])
        order = self.emit(
            lambda size, a: topi.argsort(a, axis=-1, is_ascend=False, dtype="int64"), x.shape, x
        )
        return self.slice(order, len(x.shape) - 1, 0, count, 1)

    def _summed(self, shape: Sequence[Dim], term: Callable[..., Any], *operands: Value) -> Value:
        """`term` returns its factors, and the axes to sum over."""
        dtype = "float32" if operands[0].dtype == "float16" else operands[0].dtype

        def element(*arguments: Any) -> Any:
            factors, ks = term(*arguments)
            product = reduce(operator.mul, (factor.astype(dtype) for factor in factors))
            return te.sum(product, ks) if ks else product

        result = self.compute(shape, element, *operands, name=SUMMED)
        return result if dtype == operands[0].dtype else self.cast(result, self.dtype(operands[0]))

    def matmul(self, a: Value, b: Value) -> Value:
        lead = self._common(a.shape[:-2], b.shape[:-2])

        def term(size: Any, at: Any, left: Any, right: Any) -> Any:
            k = _over(size(a.shape[-1]))
            first, second = (self._spread(x.shape[:-2], lead, at[:-2], size) for x in (a, b))
            return [left(*first, at[-2], k), right(*second, k, at[-1])], [k]

        return self._summed([*lead, a.shape[-2], b.shape[-1]], term, a, b)

    def einsum(self, *operands: Value, equation: str) -> Value:
        labels, kept = _einsum_labels(equation, [len(x.shape) for x in operands])
        dims: dict[str, Dim] = {}
        for x, own in zip(operands, labels, strict=True):
            for label, dim in zip(own, x.shape, strict=True):
                (dims[label],) = self._common([dims.get(label, 1)], [dim])

        def term(size: Any, at: Any, *tensors: Any) -> Any:
            ks = {label: _over(size(dim)) for label, dim in dims.items() if label not in kept}
            index = dict(zip(kept, at, strict=True)) | {label: k.var for label, k in ks.items()}
            places = (
                self._spread(x.shape, [dims[c] for c in own], [index[c] for c in own], size)
                for x, own in zip(operands, labels, strict=True)
            )
            return [*map(_at, tensors, places)], [*ks.values()]

        return self._summed([dims[label] for label in kept], term, *operands)

    def conv(
        self,
        x: Value,
        weights: Value,
        *bias: Value,
        strides: Sequence[int],
        pads: Sequence[int],
        dilations: Sequence[int],
        groups: int,
    ) -> Value:
        x = self.pad(x, [(0, 0), (0, 0), *((n, n) for n in pads)], 0) if any(pads) else x
        filters, channels, *kernel = weights.shape
        windows = zip(x.shape[2:], kernel, strides, dilations, strict=True)
        space = [
            (dim - (k - 1) * dilation - 1) // stride + 1 for dim, k, stride, dilation in windows
        ]

        def term(size: Any, at: Any, image: Any, taps: Any) -> Any:
            c, *ks = (_over(size(dim)) for dim in (channels, *kernel))
            channel = at[1] // size(filters // groups) * size(channels) + c if groups > 1 else c
            steps = zip(at[2:], strides, ks, dilations, strict=True)
            places = [i * stride + k * dilation for i, stride, k, dilation in steps]
            return [image(at[0], channel, *places), taps(at[1], c, *ks)], [c, *ks]

        result = self._summed([x.shape[0], filters, *space], term, x, weights)
        if not bias:
            return result
        return self.binary(result, self.reshape(bias[0], [filters, *[1] * len(space)]), "add")

    def random(self, name: str, shape: Sequence[Dim], dtype: DType) -> Value:
        raise Unsupported("a TVM library has no random numbers")

    cond, scan, loop = flow.cond, flow.scan, flow.loop
