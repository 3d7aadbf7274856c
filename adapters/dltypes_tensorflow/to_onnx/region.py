"""One ONNX graph under construction: a flat TensorFlow graph for tf2onnx, with holes in it.

A hole is what tf2onnx gets wrong or should not see: control flow, weights, and some ops. What goes
into a hole is an output of the flat graph, and what comes out of it is a placeholder. Every op is
translated before it is used, so a rule can be written in TensorFlow ops that need rules too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from dltypes.core.dtype_names import TENSORFLOW_CODES
from dltypes.ir.builder import Builder
from dltypes.ir.cleanup import sorted_nodes
from dltypes.ir.untranslatable import Refusal
from dltypes.protocols import Array
from dltypes.protocols.proofs import Operand, Origin
from dltypes.symbolic.constraint import Constraint
from dltypes_tensorflow.tensors import spec_of
from dltypes_tensorflow.to_onnx.flat import OPSET, ancestors, convert_flat
from dltypes_tensorflow.to_onnx.programs import Library, Site

_MAX_SHOWN = 8
_MAX_COPIED = 1024


@dataclass
class Shared:
    """What all the regions of a model have in common."""

    library: Library
    # What stands for an op's results: those themselves, if tf2onnx is to convert it.
    translate: Callable[[Region, tf.Operation], Sequence[tf.Tensor]]
    opset: int = OPSET
    initializers: list[ir.Value] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    limits: list[Constraint] = field(default_factory=list)
    index_limits: dict[str, int] = field(default_factory=dict)
    # The dims of each of the model's inputs.
    dims: dict[ir.Value, Any] = field(default_factory=dict)
    sites: dict[ir.Value, Site] = field(default_factory=dict)
    # The node that makes each site, by the site's name.
    origins: dict[str, Origin] = field(default_factory=dict)


class Region:
    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self.graph = tf.Graph()
        self.graph.dltypes_region = self
        self.builder = Builder(ir.Graph([], [], nodes=[]))
        self._inputs: dict[str, ir.Value] = {}
        self._outputs: dict[str, ir.Value] = {}
        self._translations: dict[str, Sequence[tf.Tensor]] = {}
        self._by_definition: dict[tuple[Any, ...], Sequence[tf.Tensor]] = {}
        self._producers: dict[str, tf.Operation] = {}
        self._sites: dict[str, tuple[tf.Tensor, Site]] = {}
        # tensor: the inputs of the model whose values it still has
        self.origins: dict[str, frozenset[str]] = defaultdict(frozenset)
        # The names of the whole numbers that are computed from dims and small constants alone.
        self.sizes: set[str] = set()

    def translated(self, x: tf.Tensor) -> tf.Tensor:
        """Return an equal tensor made only of holes and of ops that tf2onnx gets right."""
        if x.name in self._inputs:
            return x
        if x.op.name not in self._translations:
            with self.graph.as_default():
                self._translations[x.op.name] = self._translation(x.op)
        result = self._translations[x.op.name][x.value_index]
        if result is not x and result.shape.is_compatible_with(x.shape):
            result.set_shape(x.shape)
        return result

    def _translation(self, op: tf.Operation) -> Sequence[tf.Tensor]:
        inputs, attributes = [*map(self.translated, op.inputs)], op.node_def.attr
        settings = sorted((k, v.SerializeToString()) for k, v in attributes.items())
        definition = op.type, *(x.name for x in inputs), *settings
        if definition in self._by_definition and not op.op_def.is_stateful:
            return self._by_definition[definition]
        if any(new is not old for new, old in zip(inputs, op.inputs, strict=True)):
            with self.graph.name_scope(None):
                op = self.graph.create_op(op.type, inputs, name=op.name, attrs=dict(attributes))
        self._translations[op.name] = op.outputs
        results = [*map(self.translated, self.shared.translate(self, op))]
        self._translations[op.name] = self._by_definition[definition] = results
        self._producers |= {x.name: op for x in results[:1] if x.name not in definition}
        return results

    def producer(self, x: tf.Tensor) -> tf.Operation:
        """Return the op that a translated tensor stands for the first result of."""
        return self._producers.get(x.name, x.op)

    def note_site(self, x: tf.Tensor, site: Site) -> None:
        self._sites.setdefault(x.name, (x, site))

    def operand(self, x: tf.Tensor) -> Operand:
        """How a message shows the tensor."""
        if x.dtype.is_integer and (array := known(x)) is not None and array.size <= _MAX_SHOWN:
            return Operand(None, str(array.tolist()))
        name = self._sites[x.name][1].name if x.name in self._sites else None
        given = self._inputs.get(x.name)
        return Operand(name or (given.name if given else None), str(spec_of(x)))

    def from_onnx(self, value: ir.Value, dtype: tf.DType, shape: tf.TensorShape) -> tf.Tensor:
        """Wrap an ONNX value as a TensorFlow tensor."""
        with self.graph.as_default():
            x = tf.compat.v1.placeholder(dtype, shape, "given")
        self._inputs[x.name] = value
        return x

    def to_onnx(self, x: tf.Tensor) -> ir.Value:
        """Return the ONNX value of a TensorFlow tensor."""
        x = self.translated(x)
        if x.name in self._inputs:
            return self._inputs[x.name]
        if x.name not in self._outputs:
            self._outputs[x.name] = typed(x.dtype, x.shape)
        return self._outputs[x.name]

    def capture(self, x: tf.Tensor, outer: Region) -> tf.Tensor:
        """Capture an outer tensor. A small constant stays one, since it may be an axis."""
        if (array := known(x := outer.translated(x))) is not None:
            with self.graph.as_default():
                return tf.constant(array, x.dtype)
        inner = self.from_onnx(outer.to_onnx(x), x.dtype, x.shape)
        self.origins[inner.name] = outer.origins[x.name]
        if x.name in outer.sizes:
            self.sizes.add(inner.name)
        return inner

    def add(
        self, op_type: str, *inputs: Any, like: Sequence[Any], name: str = "", **attributes: Any
    ) -> list[tf.Tensor]:
        """Add an ONNX node on TensorFlow tensors. `like` has its results' dtypes and shapes."""
        values = [None if x is None else self.to_onnx(x) for x in inputs]
        results = [typed(x.dtype, x.shape) for x in like]
        name = name or f"{self.graph.get_name_scope()}/{op_type}".lstrip("/")
        self.builder.add(op_type, values, results, attributes, name)
        return [self.from_onnx(v, x.dtype, x.shape) for v, x in zip(results, like, strict=True)]

    def note_index(self, x: tf.Tensor, rows: int) -> None:
        """Note that the tensor indexes a table, and so do the inputs that it comes from."""
        limits = self.shared.index_limits
        for name in self.origins[x.name]:
            limits[name] = min(rows, limits.get(name, rows))

    def finish(
        self, name: str, inputs: Sequence[ir.Value], results: Sequence[tf.Tensor]
    ) -> ir.Graph:
        outputs = [typed(x.dtype, x.shape) for x in results]
        for x, output in zip(results, outputs, strict=True):
            self.builder.add("Identity", [self.to_onnx(x)], [output])
        needed = ancestors([self.graph.get_tensor_by_name(name) for name in self._outputs])
        used = {
            *self._inputs,
            *self._outputs,
            *(x.name for op in needed.values() for x in op.inputs),
        }
        for x, site in self._sites.values():
            if x.name in used:
                self.shared.sites[self.to_onnx(x)] = site
        if self._outputs:
            flat = convert_flat(self.graph, [*self._inputs], [*self._outputs], self.shared.refusals)
            if flat is not None:
                made = self.splice(flat, [self._inputs[str(x.name)] for x in flat.inputs])
                for value, stand_in in zip(made, self._outputs.values(), strict=True):
                    self.builder.add("Identity", [value], [stand_in])
        return ir.Graph(inputs, outputs, nodes=sorted_nodes(self.builder.pending), name=name)

    def splice(self, graph: ir.Graph, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        """Move a graph's nodes and weights here, and return its outputs."""
        self.shared.initializers += graph.initializers.values()
        graph.initializers.clear()
        return self.builder.inline(graph, arguments)


def current() -> Region:
    """Return the region of the default graph, in which a rule builds."""
    region: Region = tf.compat.v1.get_default_graph().dltypes_region
    return region


def onnx_op(op_type: str, *inputs: Any, like: Any, **attributes: Any) -> tf.Tensor:
    """Add an ONNX node with one result to the current region."""
    return current().add(op_type, *inputs, like=[like], **attributes)[0]


def typed(dtype: tf.DType, shape: tf.TensorShape, name: str | None = None) -> ir.Value:
    value = ir.Value(name=name, shape=None if shape.rank is None else ir.Shape(shape.as_list()))
    own = TENSORFLOW_CODES.get(dtype.as_datatype_enum)
    if own is not None and not dtype.is_quantized:
        value.dtype = ir.DataType(own.to("onnx"))
    return value


def known(x: tf.Tensor) -> Array | None:
    """Return the values of a small constant."""
    count = x.shape.num_elements()
    if x.op.type != "Const" or count > _MAX_COPIED:
        return None
    return np.asarray(tf.get_static_value(x))
