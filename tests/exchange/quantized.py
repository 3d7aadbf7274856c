"""Values around the ties of a quantizer, and a framework's kernels on them against NumPy's."""

import numpy as np
import pytest

import dltypes
from dltypes import DLTypesError, convert, dequantize, quantize, spec
from dltypes.exchange.quantizing import read_job
from tests.support.tensors import assert_same_bits

SHAPE = (3, 4, 5, 101)
KERNEL_CASES = [("onnx", "float8_e5m2", 1), ("torch", "uint8", None), ("tflite", "int8", 1)]


def case(dtype, axis, seed=0):
    """Values within three float32 steps of a tie, in range and beyond it; and their spec."""
    rng, count = np.random.default_rng(seed), 1 if axis is None else SHAPE[axis]
    kind = dltypes.dtype(dtype)
    low, high = max(int(kind.min), -3000), min(int(kind.max), 3000)
    scale = rng.uniform(0.001, 3, count).astype(np.float32)
    zero = rng.integers(low, high, count) * (kind.kind == "integer")
    along = [-1, *[1] * (len(SHAPE) - (axis or 0) % len(SHAPE) - 1)]
    steps = rng.integers(low - 5, high + 5, SHAPE) - zero.reshape(along) + 0.5
    ties = (steps * scale.reshape(along)).astype(np.float32)
    x = (ties.view(np.int32) + rng.integers(-3, 4, SHAPE, np.int32)).view(np.float32)
    return x, spec(dtype, scale=scale, zero_point=zero, axis=axis)


def check_kernels(definition, dtype, axis, framework, device):
    x, wanted = case(dtype, axis)
    for function in (quantize, dequantize):
        given = convert(x, framework, device=device)
        found = read_job(given, wanted, definition, function is quantize).on_device(given)
        assert type(found) is type(given)
        x = function(x, wanted, definition=definition)
        assert_same_bits(found, x)
    given = convert(np.float32([[1, 2], [np.inf, np.nan]]), framework, device=device)
    with pytest.raises(DLTypesError, match=r"inf at \[1, 0\]"):
        read_job(given, spec("int8", scale=1), definition, True).on_device(given)
