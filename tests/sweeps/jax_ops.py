"""Translate small JAX functions, and run them in ONNX Runtime on edge values."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from dltypes.errors import root_cause
from dltypes_stablehlo.module import Module
from tests.stablehlo.differential import exported_from, runner, translated
from tests.sweeps import edges
from tests.sweeps.operands import Data, feeds_of, first_fault

BFLOAT16 = np.dtype(jnp.bfloat16)


def as_they_are(*arrays):
    return arrays


@dataclass(frozen=True, eq=False)
class Case:
    """`ops` are the StableHLO ops that it is there for. `call` takes an array for each operand.

    `defined` gets the inputs, and replaces the values for which XLA leaves the result open.
    """

    name: str
    ops: tuple
    call: Callable
    operands: tuple
    dtypes: tuple
    defined: Callable = as_they_are
    # Whether a zero has a defined sign. That of a sum depends on where the sum starts.
    signs_zeros: bool = True
    may_be_dynamic: bool = True

    def results(self, *arrays):
        return jax.tree.leaves(self.call(*arrays))

    @cached_property
    def function(self):
        return jax.jit(self.results)

    def run(self, arrays):
        with _mode(arrays), warnings.catch_warnings(action="ignore"):
            return [np.asarray(x) for x in self.function(*arrays)]


class Trial(NamedTuple):
    """A case in one dtype, with fixed or with symbolic dims."""

    case: Case
    dtype: str
    is_dynamic: bool

    def __str__(self):
        return f"{self.case.name} in {self.dtype}{', symbolic' if self.is_dynamic else ''}"

    def feeds(self):
        is_brain = self.dtype == "bfloat16"
        for kind, arrays in feeds_of(self.case.operands, "float32" if is_brain else self.dtype):
            if is_brain:
                arrays = [x.astype(BFLOAT16) if x.dtype == np.float32 else x for x in arrays]
            with np.errstate(all="ignore"):
                yield kind, [np.asarray(x) for x in self.case.defined(*arrays)]

    def structs(self):
        """Axes of one size share a symbol, which is at least that size."""
        _, arrays = next(self.feeds())
        shapes = [
            [
                f"n{size}" if dim is None else str(size)
                for dim, size in zip(operand.dims, x.shape, strict=True)
            ]
            if self.is_dynamic and isinstance(operand, Data)
            else list(map(str, x.shape))
            for operand, x in zip(self.case.operands, arrays, strict=True)
        ]
        names = sorted({dim for shape in shapes for dim in shape if dim[0] == "n"})
        scope = export.SymbolicScope([f"{name} >= {name[1:]}" for name in names])
        return [
            jax.ShapeDtypeStruct(export.symbolic_shape(",".join(shape), scope=scope), x.dtype)
            for shape, x in zip(shapes, arrays, strict=True)
        ]


def trials_of(case):
    """Its first dtype has symbolic dims too."""
    trials = [Trial(case, dtype, False) for dtype in case.dtypes]
    return [*trials, Trial(case, case.dtypes[0], True)] if case.may_be_dynamic else trials


def ops_of(trial):
    structs = trial.structs()
    with _mode(structs):
        module = Module(exported_from(trial.case.results, structs).mlir_module_serialized)
    pending, found = [module.function("main")], set()
    while pending:
        for op in pending.pop().ops:
            found |= {op.name, op.attributes["name"]} if op.name == "composite" else {op.name}
            called = filter(None, map(op.attributes.get, ("callee", "decomposition")))
            pending += [*op.regions, *map(module.function, called)]
    return found


def fault_of(trial):
    """What is wrong with its translation, if anything."""
    case, structs = trial.case, trial.structs()
    with _mode(structs), warnings.catch_warnings(action="ignore"):
        run = runner(translated(case.results, structs).model)
    for kind, arrays in trial.feeds():
        expected = case.run(arrays)
        try:
            actual = run(*arrays)
        except Exception as error:
            return f"{kind}: ONNX Runtime fails: {root_cause(error)}"
        if kind in ("inf", "-inf"):  # The order of a sum decides whether inf - inf is met.
            actual = [*map(edges.with_nan_for_infinity, expected, actual)]
        if trial.dtype == "bfloat16":
            fault = next(filter(None, map(_bfloat16_fault, expected, actual)), None)
        else:
            fault = first_fault(case.run, arrays, expected, actual)
        if not fault and case.signs_zeros:
            fault = next(filter(None, map(_sign_fault, expected, actual)), None)
        if fault:
            return f"{kind}: {fault}"
    return None


def _sign_fault(expected, actual):
    differs = (expected == 0) & (actual == 0) & (np.signbit(expected) != np.signbit(actual))
    if not differs.any():
        return None
    at = tuple(map(int, np.argwhere(differs)[0]))
    return f"{differs.sum()} of {differs.size}; at {at} {actual[at]} for {expected[at]}"


def _bfloat16_fault(expected, actual):
    """Two steps of its 8 bits are allowed."""
    if not expected.dtype == actual.dtype == BFLOAT16:
        return edges.fault(expected, actual)
    want = expected.astype(np.float32)
    noise = np.nan_to_num(np.abs(want), posinf=0) * (2**-6 / edges.NOISES)
    return edges.fault(want, actual.astype(np.float32), noise)


def _mode(arrays):
    return jax.enable_x64(any(x.dtype.itemsize == 8 for x in arrays))
