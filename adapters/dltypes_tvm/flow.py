"""Control flow. Relax has no loops, so each is a function that calls itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tvm import relax, tirx

from dltypes.lowering.primitives import Branch, Flat, Step, Unsupported
from dltypes.symbolic.dim import Dim, symbol
from dltypes_tvm.builder import Value

if TYPE_CHECKING:
    from dltypes_tvm.primitives import TVMPrimitives


class _Function:
    """It takes the symbols in scope and its own, and then tensors. `results` has their types."""

    def __init__(self, tvm: TVMPrimitives, like: Sequence[Value], own: Sequence[str] = ()) -> None:
        self.tvm, self.like, self.name = tvm, like, tvm.unused("flow")
        self.outer, self.names = tvm.symbols, [*tvm.variables, *own]
        self.handle = tvm.declare(self.name, len(like))
        self.results: list[Value] = []

    def define(self, body: Callable[[list[Value]], Any]) -> _Function:
        def packed(given: list[Value]) -> Any:
            if not isinstance(result := body(given), list):
                return result
            self.results = result
            return relax.Tuple([x.expression for x in result])

        self.tvm.function(self.name, self.names, self.like, packed, self.handle)
        return self

    def __call__(self, values: Sequence[Value], *own: Dim) -> Any:
        return self.handle(*self.tvm.arguments([*self.outer, *own], values))


def _tensors(flat: Flat) -> list[Value]:
    return [x for x in flat if isinstance(x, Value)]


def _with(flat: Flat, tensors: Sequence[Value]) -> Flat:
    """Sizes hold in every function, and tensors have to be passed."""
    rest = iter(tensors)
    return [next(rest) if isinstance(x, Value) else x for x in flat]


def cond(tvm: TVMPrimitives, condition: Value, branches: Sequence[Branch], captured: Flat) -> Flat:
    given = _tensors(captured)

    def function(branch: Branch) -> _Function:
        return _Function(tvm, given).define(lambda own: branch(_with(captured, own)))

    first, second = map(function, branches)
    for a, b in zip(first.results, second.results, strict=True):
        if len(a.shape) != len(b.shape) or not all(map(tvm.is_same, a.shape, b.shape)):
            raise Unsupported("its branches give different shapes")
    return tvm.unpacked(relax.If(condition.expression, first(given), second(given)), first.results)


def loop(
    tvm: TVMPrimitives, body: Callable[[Flat, Flat], Flat], state: Flat, captured: Flat
) -> Flat:
    given, held = [*state, *_tensors(captured)], len(state)
    whole, step = _Function(tvm, given), _Function(tvm, given)
    done = _Function(tvm, given).define(lambda own: own[:held])
    step.define(lambda own: whole([*body(own[:held], _with(captured, own[held:])), *own[held:]]))
    whole.define(lambda own: relax.If(own[0].expression, step(own), done(own)))
    return tvm.unpacked(whole(given), state)


def scan(
    tvm: TVMPrimitives, body: Step, state: Flat, sequences: Flat, captured: Flat
) -> tuple[Flat, Flat]:
    """A range of steps is run as two halves, which keeps the calls shallow and the copies few."""
    given = [*state, *sequences, *_tensors(captured)]
    held, read = len(state), len(state) + len(sequences)
    names = tvm.unused("first"), tvm.unused("count")
    first, count = map(symbol, names)
    run, short, one, none, halves = (_Function(tvm, given, names) for _ in range(5))

    def step(own: list[Value]) -> list[Value]:
        items = [
            tvm.reshape(tvm.slice(x, 0, first, first + 1, 1), x.shape[1:]) for x in own[held:read]
        ]
        new, rows = body(own[:held], items, _with(captured, own[read:]))
        return [*new, *(tvm.reshape(x, [1, *x.shape]) for x in rows)]

    rows = one.define(step).results[held:]

    def ran(own: Sequence[Value], start: Dim, length: Dim) -> list[Value]:
        stacked = [Value(None, (length, *x.shape[1:]), x.dtype) for x in rows]
        return tvm.unpacked(run(own, start, length), [*state, *stacked])

    def both(own: list[Value]) -> list[Value]:
        a = ran(own, first, count // 2)
        b = ran([*a[:held], *own[held:]], first + count // 2, count - count // 2)
        return [*b[:held], *(tvm.concat(*p, axis=0) for p in zip(a[held:], b[held:], strict=True))]

    def empty(like: Value) -> Value:
        return tvm.compute([0, *like.shape[1:]], lambda size, at: tirx.const(0, like.dtype))

    def choice(least: int, enough: _Function, otherwise: _Function) -> Callable[..., Any]:
        def choose(own: list[Value]) -> Any:
            flag = tvm.compute([], lambda size, at: size(count) >= least).expression
            return relax.If(flag, enough(own, first, count), otherwise(own, first, count))

        return choose

    none.define(lambda own: [*own[:held], *map(empty, rows)])
    halves.define(both)
    short.define(choice(1, one, none))
    run.define(choice(2, halves, short))
    results = ran(given, 0, sequences[0].shape[0])
    return results[:held], results[held:]
