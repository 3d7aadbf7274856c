"""Values on which frameworks give different results."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dltypes.core.dtype import DType
from dltypes.promotion.operands import Number, Operand, Outcome, is_within
from dltypes.promotion.ops import OPS
from dltypes.promotion.values import converted, far_apart, predicted, widened
from dltypes.protocols import Array

# The plainest first. Between them they leave each range, and each float's exact integers.
_INTEGERS = (
    1, 2, 0, -7, 100, 200, 300, 2049, 30_000, 70_000, 2**24 + 1, 2**30, 3 * 10**9, 2**40 + 1,
)  # fmt: skip
_FLOATS = (1.0, 0.5, 0.0, 0.1, -7.0, 300.0, 60_000.0, 1e5, 2.0**24, 1e30, 1e300)
_MANY_FORMULAS = ("floor_divide", "remainder", "pow")


class Witness(NamedTuple):
    inputs: tuple[Array, ...]
    results: Mapping[str, Array]


def find(op: str, operands: Sequence[Operand], outcomes: Mapping[str, Outcome]) -> Witness | None:
    """The plainest of the inputs that tell most results apart, by more than rounding if any do."""
    best, best_score = None, (0, 0)
    for inputs in _inputs(op, operands):
        found = {m: predicted(m, op, operands, inputs, outcome) for m, outcome in outcomes.items()}
        results = {mode: array for mode, array in found.items() if array is not None}
        if len(results) < len(found) or any(_is_up_to_kernel(op, a) for a in results.values()):
            continue
        if any(_is_hard(op, operands, inputs, outcome.common) for outcome in outcomes.values()):
            continue
        pairs = list(itertools.combinations(results.values(), 2))
        score = (
            sum(bool(far_apart(a, b).any()) for a, b in pairs),
            sum(not np.array_equal(widened(a), widened(b), equal_nan=True) for a, b in pairs),
        )
        # A difference in rounding counts only where nothing larger was found.
        if score[0] > best_score[0] or (not best_score[0] and score > best_score):
            best, best_score = Witness(inputs, results), score
    return best


def _is_up_to_kernel(op: str, result: Array) -> bool:
    """Kernels differ on subnormals, and on some functions of an infinity."""
    size = abs(widened(result))
    is_plain = op in ("add", "subtract", "multiply", "divide") and result.dtype.kind != "c"
    if not (is_plain or op in ("where", "concat", "asarray")) and np.isnan(size).any():
        return True
    return bool(((size > 0) & (size < 1e-4)).any())


def _is_hard(op: str, operands: Sequence[Operand], inputs: Sequence[Array], common: DType) -> bool:
    """Whether kernels that use different formulas give different results."""
    # torch refuses to pick a NumPy scalar that is out of range.
    scalars = (x for operand, x in zip(operands, inputs, strict=True) if operand.form == "numpy")
    if op == "where" and any(far_apart(x, converted(x, common)).any() for x in scalars):
        return True
    if not common.eps or not (common.kind == "complex" or op in _MANY_FORMULAS):
        return False
    read = [widened(converted(array, common)) for array in inputs]
    if not all(np.isfinite(array).all() for array in read):
        return True
    if common.kind == "complex":
        return False
    a, b = read
    with np.errstate(all="ignore"):
        if op == "pow":  # Such an exponent is not known to be odd or even.
            return bool((abs(b) * common.eps >= 1).any())
        quotient, shifted = widened(converted(a / b, common)), np.fmod(a, b) + b
        is_sure = (abs(quotient) * common.eps < 0.5) & (np.floor(quotient) == a // b)
        # torch reads a single divisor without rounding it.
        is_sure &= b == widened(inputs[1])
        if op == "remainder":
            is_sure &= widened(converted(shifted, common)) - b == np.fmod(a, b)
    return not is_sure.all()


def _inputs(op: str, operands: Sequence[Operand]) -> Iterator[tuple[Array, ...]]:
    if OPS[op] == "reduction":
        for pair in itertools.combinations_with_replacement(_candidates(operands[0]), 2):
            yield (converted(np.array(pair), operands[0].dtype),)
        return
    shape = (1, 1) if op == "matmul" else (1,)
    shapes = [shape if operand.form == "tensor" else () for operand in operands]
    for chosen in itertools.product(*map(_candidates, operands)):
        yield tuple(
            converted(np.full(shape, value), operand.dtype)
            for operand, shape, value in zip(operands, shapes, chosen, strict=True)
        )


def _candidates(operand: Operand) -> Sequence[Number]:
    if operand.value is not None:
        return [operand.value]
    dtype: DType = operand.dtype
    return [v for v in (_FLOATS if dtype.eps else _INTEGERS) if is_within(v, dtype)]
