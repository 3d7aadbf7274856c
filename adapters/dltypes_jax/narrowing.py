"""Run a graph with 64-bit tensors behind the 32-bit interface of JAX's default mode.

It runs in 32 bits if every tensor is proved to fit them, and otherwise in 64 bits inside.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import NARROWED_BY_JAX, from_array_dtype
from dltypes.errors import RunError
from dltypes.lowering import ranges
from dltypes.lowering.program import Program
from dltypes.lowering.ranges import NeedsAllBits, Range, RangeAnalysis
from dltypes.protocols import Array
from dltypes_jax.primitives import JaxPrimitives
from dltypes_jax.x64 import call_in_x64

Observer = Callable[[str, Any], None]


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def in_32_bits(dtype: DType) -> Any:
    return NARROWED_BY_JAX.get(dtype, dtype).to("jax")


def narrowed_input(name: str, x: Any) -> Any:
    """A traced one has no values to check, and keeps its bits."""
    if is_traced(x) or (hasattr(x, "dtype") and _is_narrow(x)):
        return x
    array = np.asarray(x)
    with np.errstate(over="ignore"):
        narrow = array.astype(in_32_bits(from_array_dtype(array.dtype)), copy=False)
    is_lost = np.isinf(narrow) != np.isinf(array) if array.dtype.kind == "f" else narrow != array
    if is_lost.any():
        raise RunError(
            f"`{name}` holds {array[is_lost].flat[0]}, which does not fit {narrow.dtype}",
            "convert the model to `jax-x64`",
        )
    return narrow


class Narrowed:
    """The program as a function of 32-bit inputs."""

    def __init__(self, program: Program, outputs: Iterable[DType | None]) -> None:
        self._program = program
        self._tables: dict[str, Range] = {}
        # Whether each output is proved to fit 32 bits.
        self.fitting = [dtype not in NARROWED_BY_JAX for dtype in outputs]
        self._is_planning = self._is_traceable = False

    def stored(self, name: str, array: Array) -> Array:
        """A weight, in 32 bits if it loses nothing there."""
        dtype = from_array_dtype(array.dtype)
        if dtype not in NARROWED_BY_JAX:
            return array
        values = ranges.of_array(array)
        if dtype.kind == "integer":
            self._tables[name] = values
        return array.astype(in_32_bits(dtype)) if ranges.fits(values, dtype) else array

    @contextmanager
    def planning(self) -> Iterator[None]:
        """A trace with symbolic sizes in here settles which outputs are narrowed in every call."""
        before = self.fitting
        self.fitting, self._is_planning, self._is_traceable = [True] * len(before), True, True
        try:
            yield
        except Exception:
            self.fitting, self._is_traceable = before, False
            raise
        finally:
            self._is_planning = False

    def __call__(
        self,
        inputs: Sequence[Any],
        weights: Mapping[str, Any],
        key: Any = None,
        observe: Observer | None = None,
    ) -> tuple[Any, ...]:
        names = iter(self._program.graph.inputs)
        given = [_map(narrowed_input, next(names, ""), x) for x in inputs]
        is_32 = all(_is_narrow(x) for x in jax.tree.leaves((given, weights)))
        # Each call is analysed, since fixed sizes prove more than symbolic ones.
        if is_32 and all(self.fitting):
            with suppress(NeedsAllBits), jax.enable_x64(False):
                return self._run(given, weights, key, observe, is_narrow=True)[0]

        def widely(inputs: Sequence[Any], weights: Mapping[str, Any], key: Any) -> tuple[Any, ...]:
            results, analysis = self._run(inputs, weights, key, observe, is_narrow=False)
            if self._is_planning:
                self.fitting = analysis.fitting
            rows = zip(results, self.fitting, analysis.fitting, strict=True)
            return tuple(jax.tree.map(_narrow, y) if all(fit) else y for y, *fit in rows)

        if self._is_traceable and is_traced((given, weights, key)):
            return call_in_x64(widely, given, weights, key)  # type: ignore[no-any-return]
        with jax.enable_x64(True):
            return widely(given, weights, key)

    def _run(
        self,
        inputs: Sequence[Any],
        weights: Mapping[str, Any],
        key: Any,
        observe: Observer | None,
        *,
        is_narrow: bool,
    ) -> tuple[tuple[Any, ...], RangeAnalysis]:
        program, given = self._program, dict[str, Range]()

        def held(name: str, x: Any) -> Any:
            x, dtype = jnp.asarray(x), program.dtypes.get(name)
            if dtype is None or (dtype not in NARROWED_BY_JAX and _is_narrow(x)):
                return x
            values = self._tables.get(name) or ranges.of_dtype(from_array_dtype(x.dtype))
            given[name] = ranges.hull([values, given.get(name, values)])
            return x if is_narrow else x.astype(dtype.to("jax"))

        names = iter(program.graph.inputs)
        inputs = [_map(held, next(names, ""), x) for x in inputs]
        weights = {name: held(name, x) for name, x in weights.items()}
        analysis = RangeAnalysis(given, is_narrow=is_narrow)
        with jax.numpy_rank_promotion("allow"):
            return JaxPrimitives(key).run(program, inputs, weights, observe, analysis), analysis


def _map(function: Callable[[str, Any], Any], name: str, tree: Any) -> Any:
    return jax.tree.map(lambda x: function(name, x), tree)


def _is_narrow(x: Any) -> bool:
    return bool(x.dtype.itemsize < 8)


def _narrow(x: Any) -> Any:
    return x.astype(in_32_bits(from_array_dtype(x.dtype)))
