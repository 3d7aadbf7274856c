"""The inputs of ONNX's node tests in a framework, and whether its results are the right ones."""

import re

import numpy as np

import dltypes
from tests.support.node_cases import as_array, node_cases

# Their expected values are one draw of NumPy's generator, which no other can repeat.
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero))")
# Their expected values were computed in float64. In float32, errors grow with the largest one.
SPECTRA = re.compile(r"test_(dft|stft)")
# A definition in 16 bits rounds at each of its nodes, and the expected value rounded once.
TOLERANCES = {"float16": (1e-2, 1e-3), "bfloat16": (5e-2, 1e-2)}


def _types(case):
    return [port.type for port in (*case.model.graph.input, *case.model.graph.output)]


def without_strings():
    return [c for c in node_cases() if all(t.tensor_type.elem_type != 8 for t in _types(c))]


def is_plain(case):
    return all(each.HasField("tensor_type") for each in _types(case))


def native(value, framework, device=None):
    if isinstance(value, list | tuple):
        return [native(member, framework, device) for member in value]
    if value is None:
        return None
    return dltypes.convert(np.asarray(as_array(value)), framework, device=device, copy=True)


def is_right(case, results):
    expected = case.data_sets[0][1]
    scale = np.abs(as_array(expected[0])).max() if SPECTRA.match(case.name) else 1
    return _matches(expected, results, bool(RANDOM.match(case.name)), scale)


def _matches(expected, actual, is_random, scale):
    if isinstance(expected, list | tuple):
        pairs = zip(expected, actual, strict=False)
        return len(expected) == len(actual) and all(_matches(*p, is_random, scale) for p in pairs)
    if expected is None:
        return actual is None
    want, have = np.asarray(as_array(expected)), dltypes.convert(actual, "numpy")
    if (want.dtype, want.shape) != (have.dtype, have.shape) or is_random:
        return (want.dtype, want.shape) == (have.dtype, have.shape)
    if dltypes.dtype(want).eps is None:
        return np.array_equal(want, have)
    tolerances = TOLERANCES.get(want.dtype.name, (1e-3, 1e-6 * scale))
    return np.allclose(have.astype("f8"), want.astype("f8"), *tolerances, equal_nan=True)
