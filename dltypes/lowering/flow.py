"""The target's control flow, on tensors. Where values are known, Python's own does instead."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dltypes.lowering import host, sizes
from dltypes.lowering.primitives import Flat, Unsupported, target
from dltypes.lowering.tensor import Tensor, of_native, stack

Values = list[Any]
Step = Callable[[Values, Values, Values], tuple[Values, Values]]


def _flattened(values: Sequence[Any]) -> Flat:
    """Collect the target's tensors and symbolic sizes, which a tracer must be handed."""
    found = []
    for value in values:
        if isinstance(value, list):
            found += _flattened(value)
        elif value is not None and not value.is_constant:
            items = value.data.flat if value.is_host else [value.data]
            found += [item for item in items if not sizes.is_fixed(item)]
    return found


def _rebuilt(values: Sequence[Any], flat: Iterator[Any]) -> Values:
    def rebuild(value: Any) -> Any:
        if isinstance(value, list):
            return _rebuilt(value, flat)
        if value is None or value.is_constant:
            return value
        if not value.is_host:
            return of_native(next(flat), value.dtype, [value])
        items = [item if sizes.is_fixed(item) else next(flat) for item in value.data.flat]
        return Tensor(host.of_sizes(items, value.shape), value.dtype, is_host=True)

    return list(map(rebuild, values))


def _natives(values: Sequence[Any]) -> Flat:
    if not all(isinstance(value, Tensor) for value in values):
        raise Unsupported("a sequence or an optional value cannot pass through traced control flow")
    return [value.native for value in values]


def _state(flat: Flat, first: Sequence[Tensor]) -> Values:
    """What a loop carries may grow to any value."""
    return [of_native(native, x.dtype) for native, x in zip(flat, first, strict=True)]


def _among(flat: Flat, *sources: Sequence[Tensor]) -> Values:
    """Each has its values from the tensors at its place in the sources."""
    rows = zip(flat, *sources, strict=True)
    return [of_native(native, own[0].dtype, own) for native, *own in rows]


def is_traced(*values: Any) -> bool:
    """Tell whether a tensor among them, or in a list among them, has no values yet."""
    tensors = [value for value in values if isinstance(value, Tensor) and not value.is_constant]
    lists = (value for value in values if isinstance(value, list))
    is_own = any(x.is_host or target.get().is_traced(x.data) for x in tensors)
    return is_own or any(is_traced(*members) for members in lists)


def cond(
    condition: Tensor, branches: Sequence[Callable[[Values], Values]], captured: Values
) -> Values:
    if (known := condition.read()) is not None:
        return branches[0 if known.item() else 1](captured)
    made: list[Values] = []

    def traced(branch: Callable[[Values], Values]) -> Callable[[Flat], Flat]:
        def run(flat: Flat) -> Flat:
            made.append(branch(_rebuilt(captured, iter(flat))))
            return _natives(made[-1])

        return run

    flag = condition.reshape([]).native
    return _among(target.get().cond(flag, [*map(traced, branches)], _flattened(captured)), *made)


def scan(step: Step, state: Values, sequences: Values, captured: Values) -> tuple[Values, Values]:
    length = sequences[0].shape[0]
    if not is_traced(state, sequences, captured) and length:
        rows = []
        for index in range(length):
            state, row = step(state, [x.at(0, index) for x in sequences], captured)
            rows.append(row)
        return state, [stack(column) for column in zip(*rows, strict=True)]
    made: Values = []

    def traced(carried: Flat, items: Flat, flat: Flat) -> tuple[Flat, Flat]:
        given = _state(carried, state), _among(items, sequences)
        new, made[:] = step(*given, _rebuilt(captured, iter(flat)))
        return _natives(new), _natives(made)

    last, stacked = target.get().scan(
        traced, _natives(state), _natives(sequences), _flattened(captured)
    )
    return _state(last, state), _among(stacked, made)


def loop(step: Callable[[Values, Values], Values], state: Values, captured: Values) -> Values:
    """Loop while the first of the state is true. The loop is always traced."""

    def traced(carried: Flat, flat: Flat) -> Flat:
        return _natives(step(_state(carried, state), _rebuilt(captured, iter(flat))))

    return _state(target.get().loop(traced, _natives(state), _flattened(captured)), state)


def repeat(step: Callable[[Values, Values], Values], state: Values, captured: Values) -> Values:
    """Like `loop`, but in Python where the values are known."""
    if is_traced(state, captured):
        return loop(step, state, captured)
    while state[0].numbers()[0]:
        state = step(state, captured)
    return state
