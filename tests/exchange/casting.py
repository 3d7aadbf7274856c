"""Hold a framework's casts on a device to exact arithmetic, bit for bit."""

import itertools
import random
import re

import numpy as np
import pytest

from dltypes import DLTypesError, cast_report, convert
from tests.support.exact import exactly, expect, hard_values, is_float
from tests.support.tensors import CLASSES, HELD, assert_same_bits, device_of, jax, make

COMMON = ["float16", "bfloat16", "float32", "float64", "int32", "int64"]
NARROWING = [
    ("float64", "float32"),
    ("float64", "float16"),
    ("float32", "bfloat16"),
    ("float16", "bfloat16"),
]
# What a framework has no kernels for, and is cast through NumPy.
LACKING = {"torch": "int[124]$|float4_", "jax": "int1$", "tensorflow": "int[24]$|float4_|uz"}


def reals(framework, with_kernels=False):
    left_out = "complex|string" + (f"|{LACKING[framework]}" if with_kernels else "")
    return [name for name in HELD[framework] if not re.search(left_out, name)]


def cast(x, target, casting):
    to = "jax-x64" if isinstance(x, CLASSES["jax"]) else None
    return convert(x, to, dtype=target, casting=casting)


def check_pair(framework, source, target, device="cpu"):
    array = hard_values(source, target)
    expected, note = expect(array, target), f"{source} to {target}"
    x = make(framework, array, device)
    assert_same_bits(result := cast(x, target, "saturate"), expected.saturated, note)
    assert device_of(result) == device
    values = exactly(array)
    lost = expected.overflowed | expected.lost_nan
    refusals = {
        "exact": expected.changed,
        "checked": lost if is_float(target) else expected.changed,
    }
    is_special = ~np.isfinite(values) | ((abs(values) < 2e-38) & (values != 0))

    def only(kept):
        """The same shape throughout, since JAX compiles anew for each."""
        return np.where(kept, np.arange(array.size), expected.changed.argmin())

    if expected.changed.all():
        return
    for mode, refused in refusals.items():
        # The ordinary values alone take the quick paths.
        for kept in (~refused, ~refused & ~is_special, ~refused & ~is_special & (abs(values) < 99)):
            result = cast(make(framework, array[only(kept)], device), target, mode)
            assert_same_bits(result, expected.saturated[only(kept)], f"{note}, {mode}")
        by_size = np.flatnonzero(refused)[np.argsort(values[refused])]
        nearest = by_size[np.argsort(abs(values[by_size]))]
        for index in {*by_size[:1], *by_size[-1:], *nearest[:2], *nearest[values[nearest] < 0][:1]}:
            alone = array[only(np.arange(array.size) == index)]
            with pytest.raises(DLTypesError, match=rf" at \[{index}\] "):
                cast(make(framework, alone, device), target, mode)
    check_report(cast_report(x, target), expected, refusals["checked"], is_float(target), note)


def check_report(report, expected, refused, to_float, note):
    rounded = expected.errors != 0
    underflowed = rounded & (exactly(expected.saturated) == 0) & to_float
    counts = [expected.overflowed, expected.lost_nan, underflowed, rounded & ~underflowed]
    assert [report.overflowed, report.lost_nan, report.underflowed, report.inexact] == [
        mask.sum() for mask in counts
    ], note
    assert report.truncated == (0 if to_float else report.inexact), note
    assert report.max_error == float(expected.errors.max()), note
    for found, mask in ((report.first_index, expected.changed), (report.first_refused, refused)):
        assert found == ((mask.argmax(),) if mask.any() else None), note


def check_pairs(framework, device, sample_size):
    pairs = list(itertools.permutations(reals(framework, device != "cpu"), 2))
    floats = list(itertools.permutations(COMMON[:4], 2))
    some = floats + random.Random(0).sample(pairs, 10)
    if framework == "jax":  # It compiles for most of a second for each pair.
        some = [*NARROWING, ("bfloat16", "float64"), *some[-4:]]
        pairs = floats + random.Random(0).sample(pairs, 250)
    for source, target in sample_size(some, pairs):
        check_pair(framework, source, target, device)
        if framework == "jax":
            jax.clear_caches()  # Each compiled function keeps memory maps, and those run out.
