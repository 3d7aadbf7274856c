import copy
import functools
import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import dltypes
from dltypes import DLTypesError, dtype
from dltypes.core.dtype import DTYPES
from dltypes.core.dtype_names import SPELLINGS
from tests.support.releases import at_least, since, tensor_proto

IN_NUMPY = list(SPELLINGS["numpy"])
FLOATS = [d for d in IN_NUMPY if d.kind == "floating"]
SMALL = [d for d in IN_NUMPY if d.kind in ("floating", "integer") and d.bits <= 16]


@functools.cache
def all_values(small):
    """The float64 bit pattern of every value, with one NaN for all."""
    patterns = np.arange(1 << small.bits, dtype=np.uint16 if small.bits == 16 else np.uint8)
    with np.errstate(invalid="ignore"):
        values = patterns.view(small.to("numpy")).astype(np.float64)
    return frozenset(np.where(np.isnan(values), np.nan, values).view(np.uint64).tolist())


@pytest.mark.parametrize("ours", [d for d in FLOATS if d.bits <= 64], ids=str)
def test_a_float_has_the_limits_that_finfo_reports(ours):
    theirs = ml_dtypes.finfo(ours.to("numpy"))
    assert ours.bits == theirs.bits
    for limit in ("min", "max", "eps", "smallest_normal", "smallest_subnormal"):
        assert getattr(ours, limit) == float(getattr(theirs, limit)), limit


def test_the_long_double_has_the_limits_that_finfo_reports():
    ours, theirs = dtype(np.longdouble), np.finfo(np.longdouble)
    assert ours.eps == theirs.eps
    assert np.longdouble(f"{ours.max:.10e}"[:9] + f"e{ours.max.adjusted()}") / theirs.max > 0.9999


@pytest.mark.parametrize("ours", [d for d in IN_NUMPY if d.kind == "integer"], ids=str)
def test_an_integer_has_the_limits_that_iinfo_reports(ours):
    theirs = ml_dtypes.iinfo(ours.to("numpy"))
    assert (ours.min, ours.max, ours.bits, ours.eps) == (theirs.min, theirs.max, theirs.bits, None)


@pytest.mark.parametrize("ours", SMALL, ids=str)
def test_special_values_are_those_among_all_bit_patterns(ours):
    values = np.array(sorted(all_values(ours)), np.uint64).view(np.float64)
    assert (ours.has_inf, ours.has_nan) == (np.isinf(values).any(), np.isnan(values).any())


def test_holds_means_that_every_value_is_there():
    for wide, narrow in itertools.product(SMALL, repeat=2):
        assert wide.holds(narrow) == (all_values(narrow) <= all_values(wide)), (wide, narrow)


@pytest.mark.parametrize("shape", [(), (0,), (1,), (3,), (5, 7)], ids=str)
@pytest.mark.parametrize(
    "is_float6", [False, pytest.param(True, marks=since("onnx", "1.24", "float6"))]
)
def test_packed_bytes_are_those_that_onnx_stores(shape, is_float6):
    for ours in (d for d in SPELLINGS["onnx"] if d.bits and (d.bits == 6) == is_float6):
        array = np.zeros(shape, ours.to("numpy"))
        write = numpy_helper.from_array if at_least("onnx", "1.24") else tensor_proto
        assert ours.nbytes(shape) == len(write(array).raw_data), ours
        assert ours.nbytes(shape, packed=False) == array.nbytes


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [("string", [2], "no fixed size"), ("int8", [-1], "0 or more"), ("int8", ["n"], "integers")],
)
def test_bytes_are_refused_where_they_are_not_defined(name, shape, cause):
    with pytest.raises(DLTypesError, match=cause):
        dtype(name).nbytes(shape)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("f16", "float16"),
        ("i8", "int8"),
        ("u4", "uint4"),
        ("c64", "complex64"),
        ("BF16", "bfloat16"),
        (" FP32 ", "float32"),
        ("F8_E4M3", "float8_e4m3fn"),
        ("float8_e4m3", "float8_e4m3"),
        ("FLOAT8E8M0", "float8_e8m0fnu"),
        ("torch.int", "int32"),
        ("torch.half", "float16"),
        ("np.float", "float64"),
        ("tensor(float)", "float32"),
        ("DT_DOUBLE", "float64"),
        ("jax.numpy.bfloat16", "bfloat16"),
    ],
)
def test_every_spelling_gives_the_one_instance(text, name):
    assert dtype(text) is DTYPES[name]


def test_a_copy_is_the_same_instance():
    ours = dtype("float4_e2m1fn")
    assert pickle.loads(pickle.dumps(ours)) is copy.deepcopy(ours) is ours


@pytest.mark.parametrize(
    ("ambiguous", "readings"),
    [
        ("float", "float64.*float32"),
        (int, "int64.*int32"),
        (3, "int8 in onnx, int32 in tensorflow"),
    ],
)
def test_what_frameworks_read_differently_is_refused_with_both_readings(ambiguous, readings):
    with pytest.raises(DLTypesError, match=readings):
        dtype(ambiguous)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: dtype("flaot32"), "did you mean `float32`"),
        (lambda: dtype("int8").to("pytorch"), "did you mean `torch`"),
        (lambda: dtype(None), "NoneType"),
        (lambda: dtype(np.floating), "family"),
        (lambda: dtype(dltypes.spec("floating")), "one dtype"),
    ],
)
def test_a_mistake_is_named(call, cause):
    with pytest.raises(DLTypesError, match=cause):
        call()
