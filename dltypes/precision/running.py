"""Run a net in ONNX Runtime, in the arithmetic that its dtypes call for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from dltypes.core.dtype import HALVES, DType
from dltypes.errors import MissingKernelError, RunError, UsageError, root_cause
from dltypes.precision.net import (
    FLOAT32,
    FLOAT64,
    SMALL,
    Net,
    Node,
    Writer,
    rename_inputs,
    rewrite,
    set_nodes,
    tensor_type,
)
from dltypes.precision.noise import fix_noise
from dltypes.precision.widening import faithful
from dltypes.protocols import Array, Feeds, registry
from dltypes.protocols.precision import Batch

Outputs = dict[str, Array]


class Runner:
    """A narrow output comes back as float32, and random nodes draw the same numbers each time.

    `extend` may add outputs to the float32 graph; it is told each tensor's name before rounding.
    With `fused`, the runtime optimizes the graph, as it does for its users.
    With `unbounded`, results are rounded and never overflow or vanish.
    """

    def __init__(
        self,
        net: Net,
        extend: Callable[[Net, dict[str, str]], object] | None = None,
        fused: bool = False,
        unbounded: bool = False,
    ) -> None:
        self._inputs = {value.name: net.dtypes.get(value.name) for value in net.graph.input}
        wide, unrounded = faithful(net, unbounded)
        if extend:
            extend(wide, unrounded)
        rewrite(wide, fix_noise)
        _with_plain_ends(wide)
        large = {name: array for name, array in wide.weights.items() if array.size > SMALL}
        # The runtime reads NumPy's own types in place.
        self._weights = {
            n: np.ascontiguousarray(a) for n, a in large.items() if a.dtype.isbuiltin == 1
        }
        model = wide.outline(large.keys() - self._weights.keys())
        try:
            self._run = self._open(model, fused)
        except RunError as error:
            if not isinstance(error, MissingKernelError) or FLOAT64 not in net.dtypes.values():
                message = f"ONNX Runtime cannot load it: {error.message}"
                raise RunError(message, "change the op that it names") from error
            self._run = _reference_evaluator(model)

    def __call__(self, feeds: Feeds) -> Outputs:
        given = {name: self._fed(name, feeds[name]) for name in self._inputs}
        return {name: _joined(each) for name, each in self._run(given | self._weights).items()}

    def _fed(self, name: str, array: Array) -> Array:
        if (dtype := self._inputs[name]) is None or dtype.kind == "string":
            return array
        with np.errstate(over="ignore"):
            own = np.asarray(array, dtype.to("numpy"), order="C")
        if dtype.kind == "integer" and (lost := own != array).any():
            message = f"the input `{name}` has {array[lost].ravel()[0]}, which {dtype} cannot hold"
            raise UsageError(message, "leave out --int32-inputs")
        return own if _is_plain(dtype) else own.astype(np.float32)

    def _open(self, model: onnx.ModelProto, fused: bool) -> Callable[[Feeds], dict[str, Any]]:
        constants = self._weights if fused else {}
        _as_constants(model, list(constants))
        session = registry.runtime().open_model(model.SerializeToString(), None, fused, constants)
        if fused:
            self._weights = {}
        return session.run_plain


def _reference_evaluator(model: onnx.ModelProto) -> Callable[[Feeds], dict[str, Any]]:
    """It is slow, but it has every op in float64."""
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)

    def run(feeds: Feeds) -> dict[str, Any]:
        try:
            results = evaluator.run(None, dict(feeds))
        except Exception as error:
            raise RunError(root_cause(error)) from error
        return dict(zip(evaluator.output_names, results, strict=True))

    return run


@contextmanager
def blamed_on(batch: Batch, subject: str = "the source model") -> Iterator[None]:
    try:
        yield
    except RunError as error:
        message = f"{subject} fails on {batch.label}: {error.message}"
        raise RunError(message, "pass inputs that the model accepts with --data") from error


def _is_plain(dtype: DType) -> bool:
    """Whether it goes in and out of a session as it is."""
    return dtype.kind == "string" or (
        dtype not in HALVES and np.dtype(dtype.to("numpy")).isbuiltin == 1
    )


def _with_plain_ends(net: Net) -> None:
    """float32 holds every value of the 8-bit floats and packed integers that NumPy lacks."""
    inputs = {value.name for value in net.graph.input}
    ports = (*net.graph.input, *net.graph.output)
    odd = {v.name: own for v in ports if (own := net.dtypes.get(v.name)) and not _is_plain(own)}
    if not odd:
        return
    for value in (value for value in ports if value.name in odd):
        tensor_type(value).elem_type = FLOAT32.to("onnx")
    start = Writer(net)
    inner = {name: start.cast(name, dtype) for name, dtype in odd.items() if name in inputs}

    def edit(node: Node, writer: Writer) -> bool:
        rename_inputs(node, inner)
        if is_last := node.output[0] in odd:
            writer.cast(node.input[0], FLOAT32, node.output[0])
            inner[node.output[0]] = node.input[0]
        return is_last

    rewrite(net, edit)
    set_nodes(net.graph, [*start.nodes, *net.graph.node])


def _joined(result: Any) -> Array:
    """The values of a sequence, a map or an optional, in one row."""
    if isinstance(result, dict):
        return np.array(list(result.values()))
    if result is None or isinstance(result, list):
        parts = [_joined(part).ravel() for part in result or ()]
        return np.concatenate(parts) if parts else np.empty(0, np.float32)
    return np.asarray(result)


def _as_constants(model: onnx.ModelProto, names: Sequence[str]) -> None:
    graph = model.graph
    for index in reversed([i for i, value in enumerate(graph.input) if value.name in names]):
        kind = graph.input[index].type.tensor_type
        tensor = graph.initializer.add(name=graph.input[index].name, data_type=kind.elem_type)
        tensor.dims.extend(dim.dim_value for dim in kind.shape.dim)
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value="given")
        del graph.input[index]
