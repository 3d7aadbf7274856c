"""The table of cases, and what they share."""

import numpy as np

from tests.sweeps.jax_ops import Case

FLOAT32 = ("float32",)
WIDE = ("float32", "float64")
FLOATS = (*WIDE, "float16")
EVERY_FLOAT = (*FLOATS, "bfloat16")
SIGNED = ("int32", "int64", "int8", "int16")
INTEGERS = (*SIGNED, "uint8", "uint16", "uint32", "uint64")
NUMBERS = (*FLOATS, *INTEGERS)
ALL = (*NUMBERS, "bfloat16", "bool")
# For a further use of an op, and for those that only move values.
SOME = ("float32", "float64", "float16", "int64", "uint64", "int16", "bool")
USUAL = ("float32", "int64")

CASES = {}


def case(name, ops, dtypes, call, *operands, **options):
    assert name not in CASES
    CASES[name] = Case(name, tuple(ops.split()), call, operands, dtypes, **options)


def summing(*arguments, **options):
    case(*arguments, signs_zeros=False, **options)


def without_nan(x):
    return [np.where(x != x, x.dtype.type(0), x)]


def finite(*arrays):
    return [np.where(np.isfinite(x), x, x.dtype.type(0)) for x in arrays]


def finite_weights(x, *others):
    """Whether a weight that is not finite meets a zero of the padding is up to the kernel."""
    return x, *finite(*others)
