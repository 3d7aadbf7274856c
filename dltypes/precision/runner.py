"""Run a model in ONNX Runtime, in the arithmetic that its dtypes call for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from dltypes.core.dtype import HALVES, DType
from dltypes.errors import MissingKernelError, RunError, UsageError, failing_as
from dltypes.ir.builder import Builder, store
from dltypes.ir.cleanup import clear_value_info
from dltypes.ir.dtypes import FLOAT32, FLOAT64, dtype_of, dtypes_of, set_dtype
from dltypes.precision.graph import clone
from dltypes.precision.simulation import fix_random_numbers, round_results
from dltypes.precision.upcasting import upcast
from dltypes.precision.weights import constants_of, weights_to_inputs
from dltypes.protocols import Array, Feeds, registry
from dltypes.protocols.precision import Batch

Outputs = dict[str, Array]


class Runner:
    """A 16-bit output comes back as float32, and random nodes draw the same numbers each time.

    `instrument` may add outputs to the float32 graph; it is given each value before rounding.
    With `fused`, the runtime optimizes the graph, as it does for its users.
    With `unbounded`, results are rounded and never overflow or vanish.
    With `in_place`, the model is used up, which saves a clone.
    """

    def __init__(
        self,
        source: ir.Model,
        instrument: Callable[[Builder, dict[ir.Value, ir.Value]], object] | None = None,
        fused: bool = False,
        unbounded: bool = False,
        in_place: bool = False,
    ) -> None:
        model, dtypes = source if in_place else clone(source), dtypes_of(source)
        self._inputs = {str(value.name): dtype_of(value) for value in model.graph.inputs}
        upcast(model)
        new = Builder(model.graph)
        unrounded = round_results(new, dtypes, unbounded)
        if instrument:
            with new.inside(model.graph):
                instrument(new, unrounded)
        fix_random_numbers(new)
        _cast_ports_to_float32(new)
        clear_value_info(model)
        # The runtime reads only NumPy's own types in place.
        embedded = {str(v.name) for v, a in constants_of(model).items() if a.dtype.isbuiltin != 1}
        weights = weights_to_inputs(model, embedded)
        weights = {name: np.require(array, None, ["C", "A"]) for name, array in weights.items()}
        constants, self._weights = (weights, {}) if fused else ({}, weights)
        _declare_external(model.graph, constants)
        self._run: Callable[[Feeds], dict[str, Any]]
        try:
            message = ir.to_proto(model).SerializeToString()
            self._run = registry.runtime().open_model(message, None, fused, constants).run_plain
        except RunError as error:
            if not isinstance(error, MissingKernelError) or FLOAT64 not in dtypes.values():
                cause = f"ONNX Runtime cannot load it: {error.message}"
                raise RunError(cause, "change the op that it names") from error
            for name, array in constants.items():
                store(model.graph.initializers[name], array)
            self._run = _reference_evaluator(ir.to_proto(model))

    def __call__(self, feeds: Feeds, weights: Feeds | None = None) -> Outputs:
        """`weights` replace those of their names for this run, unless it is fused."""
        given = {name: self._fed(name, feeds[name]) for name in self._inputs}
        found = self._run({**given, **self._weights, **(weights or {})})
        return {name: _joined(each) for name, each in found.items()}

    def _fed(self, name: str, array: Array) -> Array:
        if (dtype := self._inputs[name]) is None or dtype.kind == "string":
            return array
        with np.errstate(over="ignore"):
            own = np.asarray(array, dtype.to("numpy"), order="C")
        if dtype.kind == "integer" and (lost := own != array).any():
            message = f"the input `{name}` has {array[lost].ravel()[0]}, which {dtype} cannot hold"
            raise UsageError(message, "leave out --int32-inputs")
        return own if _is_plain(dtype) else own.astype(np.float32)


def _reference_evaluator(model: onnx.ModelProto) -> Callable[[Feeds], dict[str, Any]]:
    """ONNX's own evaluator is slow, but it has every op in float64."""
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)

    def run(feeds: Feeds) -> dict[str, Any]:
        with failing_as(RunError):
            results = evaluator.run(None, dict(feeds))
        return dict(zip(evaluator.output_names, results, strict=True))

    return run


@contextmanager
def running_on(batch: Batch, subject: str = "the source model") -> Iterator[None]:
    """Report a failure as one of the batch's inputs."""
    try:
        yield
    except RunError as error:
        message = f"{subject} fails on {batch.label}: {error.message}"
        raise RunError(message, "pass inputs that the model accepts with --data") from error


def _is_plain(dtype: DType) -> bool:
    """Tell whether an array of this dtype goes in and out of a session as it is."""
    return dtype.kind == "string" or (
        dtype not in HALVES and np.dtype(dtype.to("numpy")).isbuiltin == 1
    )


def _cast_ports_to_float32(new: Builder) -> None:
    """float32 holds every value of the 8-bit floats and packed integers that NumPy lacks."""
    for value in dict.fromkeys([*new.graph.inputs, *new.graph.outputs]):
        if (dtype := dtype_of(value)) is None or _is_plain(dtype):
            continue
        set_dtype(value, FLOAT32)
        if identity := value.producer():
            identity.op_type = "Cast"
            identity.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))
        else:
            new.redirect(value, new.cast(value, dtype))
    new.insert_first(new.graph)


def _joined(result: Any) -> Array:
    """Return the values of a sequence, a map or an optional, in one row."""
    if isinstance(result, dict):
        return np.array(list(result.values()))
    if result is None or isinstance(result, list):
        parts = [_joined(part).ravel() for part in result or ()]
        return np.concatenate(parts) if parts else np.empty(0, np.float32)
    return np.asarray(result)


def _declare_external(graph: ir.Graph, constants: Feeds) -> None:
    """Turn inputs into external initializers, whose arrays the session is given when it opens."""
    for value in [value for value in graph.inputs if value.name in constants]:
        assert value.name and value.dtype and value.shape
        graph.inputs.remove(value)
        value.const_value = ir.ExternalTensor(
            "given", None, None, value.dtype, shape=value.shape, name=value.name
        )
        graph.register_initializer(value)
