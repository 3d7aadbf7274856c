"""The target's control flow, on tensors. Where values are known, Python's own does instead."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dltypes.core.dtype import DType
from dltypes_onnx.lowering import host, sizes
from dltypes_onnx.lowering.primitives import Flat, Unsupported, target
from dltypes_onnx.lowering.tensor import Tensor, stack

Values = list[Any]
Step = Callable[[Values, Values, Values], tuple[Values, Values]]


def _flattened(values: Sequence[Any]) -> Flat:
    """The target's tensors and symbolic sizes in the values. A tracer must be handed those."""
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
            return Tensor(next(flat), value.dtype)
        items = [item if sizes.is_fixed(item) else next(flat) for item in value.data.flat]
        return Tensor(host.of_sizes(items, value.shape), value.dtype, is_host=True)

    return list(map(rebuild, values))


def _natives(values: Sequence[Any]) -> Flat:
    if not all(isinstance(value, Tensor) for value in values):
        raise Unsupported("a sequence or an optional value cannot pass through traced control flow")
    return [value.native for value in values]


def _tensors(flat: Flat, dtypes: Sequence[DType]) -> Values:
    return [Tensor(native, dtype) for native, dtype in zip(flat, dtypes, strict=True)]


def _dtypes(values: Sequence[Tensor]) -> list[DType]:
    return [value.dtype for value in values]


def is_traced(*values: Any) -> bool:
    """Whether a tensor among them, or in a list among them, has no values yet."""
    tensors = [value for value in values if isinstance(value, Tensor) and not value.is_constant]
    lists = (value for value in values if isinstance(value, list))
    is_own = any(x.is_host or target.get().is_traced(x.data) for x in tensors)
    return is_own or any(is_traced(*members) for members in lists)


def cond(
    condition: Tensor, branches: Sequence[Callable[[Values], Values]], captured: Values
) -> Values:
    if (known := condition.read()) is not None:
        return branches[0 if known.item() else 1](captured)
    dtypes: list[DType] = []

    def traced(branch: Callable[[Values], Values]) -> Callable[[Flat], Flat]:
        def run(flat: Flat) -> Flat:
            results = branch(_rebuilt(captured, iter(flat)))
            natives, dtypes[:] = _natives(results), _dtypes(results)
            return natives

        return run

    flag = condition.reshape([]).native
    return _tensors(target.get().cond(flag, [*map(traced, branches)], _flattened(captured)), dtypes)


def scan(step: Step, state: Values, sequences: Values, captured: Values) -> tuple[Values, Values]:
    length = sequences[0].shape[0]
    if not is_traced(state, sequences, captured) and length:
        rows = []
        for index in range(length):
            state, row = step(state, [x.at(0, index) for x in sequences], captured)
            rows.append(row)
        return state, [stack(column) for column in zip(*rows, strict=True)]
    dtypes: list[DType] = []

    def traced(carried: Flat, items: Flat, flat: Flat) -> tuple[Flat, Flat]:
        given = _tensors(carried, _dtypes(state)), _tensors(items, _dtypes(sequences))
        new, row = step(*given, _rebuilt(captured, iter(flat)))
        natives, dtypes[:] = _natives(row), _dtypes(row)
        return _natives(new), natives

    last, stacked = target.get().scan(
        traced, _natives(state), _natives(sequences), _flattened(captured)
    )
    return _tensors(last, _dtypes(state)), _tensors(stacked, dtypes)


def loop(step: Callable[[Values, Values], Values], state: Values, captured: Values) -> Values:
    """While the first of the state is true. It is always traced."""

    def traced(carried: Flat, flat: Flat) -> Flat:
        return _natives(step(_tensors(carried, _dtypes(state)), _rebuilt(captured, iter(flat))))

    return _tensors(
        target.get().loop(traced, _natives(state), _flattened(captured)), _dtypes(state)
    )
