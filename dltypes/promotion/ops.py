"""The ops that have rules, under their array API names."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Literal

from dltypes.errors import UsageError, did_you_mean

Family = Literal[
    "arithmetic", "comparison", "bitwise", "choice", "joining",
    "maths", "unary", "reduction", "index", "filling", "creation", "layer",
]  # fmt: skip

FAMILIES: dict[Family, str] = {
    "arithmetic": "add subtract multiply divide floor_divide remainder pow",
    "comparison": "equal not_equal less less_equal greater greater_equal",
    "bitwise": "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift",
    "choice": "maximum minimum where",
    "joining": "concat matmul",
    "maths": "sqrt exp log sin cos tanh reciprocal",
    "unary": "abs negative square sign floor ceil round bitwise_invert",
    "reduction": "sum prod mean var std max min cumulative_sum",
    "index": "argmax argmin argsort nonzero count_nonzero",
    "filling": "asarray full arange",
    "creation": "zeros ones eye linspace",
    # These have float32 parameters, and rules only under mixed precision.
    "layer": """linear conv embedding attention layer_norm batch_norm softmax gelu max_pool
        mse_loss cross_entropy""",
}
OPS: dict[str, Family] = {op: family for family, ops in FAMILIES.items() for op in ops.split()}

_BINARY = ("arithmetic", "comparison", "bitwise", "choice", "joining")

# An op that has a Python operator means that operator.
OPERATORS: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("+", operator.add),
    "subtract": ("-", operator.sub),
    "multiply": ("*", operator.mul),
    "divide": ("/", operator.truediv),
    "floor_divide": ("//", operator.floordiv),
    "remainder": ("%", operator.mod),
    "pow": ("**", operator.pow),
    "equal": ("==", operator.eq),
    "not_equal": ("!=", operator.ne),
    "less": ("<", operator.lt),
    "less_equal": ("<=", operator.le),
    "greater": (">", operator.gt),
    "greater_equal": (">=", operator.ge),
    "bitwise_and": ("&", operator.and_),
    "bitwise_or": ("|", operator.or_),
    "bitwise_xor": ("^", operator.xor),
    "bitwise_left_shift": ("<<", operator.lshift),
    "bitwise_right_shift": (">>", operator.rshift),
    "matmul": ("@", operator.matmul),
    "negative": ("-", operator.neg),
    "bitwise_invert": ("~", operator.invert),
}


def arity(op: str) -> int:
    """The operands that decide the dtype. `where` has a bool condition besides."""
    return 2 if OPS[op] in _BINARY else 0 if OPS[op] == "creation" else 1


def find_op(text: str) -> str:
    """The op with that name or operator."""
    by_symbol = {symbol: op for op, (symbol, _) in reversed(OPERATORS.items())}
    op = by_symbol.get(text, text) if isinstance(text, str) else None
    if op not in OPS:
        hint = did_you_mean(str(text), OPS, f"use one of {' '.join(OPS)}")
        raise UsageError(f"there are no promotion rules for the op `{text}`", hint)
    return str(op)


def expression(op: str, *operands: object) -> str:
    if op not in OPERATORS or not operands:
        return f"{op}({', '.join(map(str, operands))})"
    symbol = OPERATORS[op][0]
    return f" {symbol} ".join(map(str, operands)) if operands[1:] else f"{symbol}{operands[0]}"
