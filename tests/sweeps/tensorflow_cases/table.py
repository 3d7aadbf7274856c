"""The table of cases, and what they share."""

import inspect
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.sweeps.operands import channels
from tests.sweeps.tensorflow_ops import Case

raw = tf.raw_ops
i32, i64, f32 = np.int32, np.int64, np.float32

FLOAT32 = ("float32",)
FLOATS = ("float32", "float64", "float16")
INDICES = ("int32", "int64")
INTEGERS = (*INDICES, "int8", "int16", "uint8", "uint16", "uint32", "uint64")
NUMBERS = (*FLOATS, *INTEGERS)
ALL = (*NUMBERS, "bool")
# For a further use of an op, and for those that only move values.
USUAL = ("float32", "int64")
SOME = ("float32", "float64", "int64", "int16", "bool")

SORTED, UNSORTED = i32([0, 0, 0, 2, 3, 3]), i64([3, -1, 0, 3, 3, 0])
PLACES = i32([[0, 1], [2, 0], [0, 1], [1, 1]])
IMAGE, VOLUME = channels(2, 7, 6, 4), channels(2, 5, 4, 6, 4)

CASES = []


def case(op, dtypes, call, *operands, **options):
    caller = inspect.currentframe().f_back
    place = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
    CASES.append(Case(op, call, operands, dtypes, place, **options))


def by_position(op, **attributes):
    call = getattr(raw, op)
    names = list(inspect.signature(call).parameters)
    return lambda *tensors: call(**dict(zip(names, tensors, strict=False)), **attributes)


# What TensorFlow leaves open.


def without_nan(x, *rest):
    """It sorts by comparing, so where a NaN ends up depends on where it was."""
    return np.where(x != x, x.dtype.type(0), x), *rest


def finite(*arrays):
    """For ops whose kernels index by what they compute, or multiply what they skip by 0."""
    return [np.where(np.isfinite(x), x, x.dtype.type(0)) for x in arrays]


def finite_weights(x, *others):
    """Whether a weight that is not finite meets a zero or its own opposite is up to the kernel."""
    return x, *finite(*others)


def without_ties(scores, *rest):
    """Equal scores of different classes come out of an unstable sort."""
    _, firsts = np.unique(scores, return_index=True)
    is_first = np.isin(np.arange(scores.size), firsts).reshape(scores.shape)
    return np.where(is_first, scores, scores.dtype.type(np.nan)), *rest


def unsigned_unless_float32(x, *rest):
    """It computes in float32 whatever the dtype, so what cancels leaves that rounding behind."""
    return x if x.dtype == f32 else np.abs(x), *rest
