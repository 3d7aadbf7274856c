"""Give each node of a float32 model its dtype, and insert Casts where two dtypes meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DType
from dltypes.formats.onnx.schemas import signature_of, variable_at
from dltypes.ir.builder import Builder, store
from dltypes.ir.dtypes import FLOAT32, dtype_of, floats, is_float, set_dtype
from dltypes.ir.nodes import attribute, nodes_of, op_of, subgraphs_of, values_of
from dltypes.precision.files import at_opset
from dltypes.precision.graph import CONTROL_FLOW, SHAPE_OPS, clone
from dltypes.precision.masks import saturated
from dltypes.precision.type_inference import signature_at
from dltypes.precision.upcasting import rounded
from dltypes.precision.weights import array_of, is_weight
from dltypes.protocols import Array

# op: the attribute that states its output's dtype
_STATED_BY = {"Cast": "to"} | dict.fromkeys(
    "Bernoulli EyeLike RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split(),
    "dtype",
)
# op: its inputs that are places or counts, which stay exact whatever the op computes in
_EXACT_INPUTS = {"Resize": (1,), "OneHot": (0, 1), "Dropout": (1,), "Range": (0, 1, 2)}
_TAKE_ANY = (*SHAPE_OPS, "Cast")

_BFLOAT16_OPSETS = (13, 14, 16, 22)

# The owner of the main graph's inputs and outputs.
INTERFACE = ""


class Endpoint(NamedTuple):
    """Where a tensor is made or read. It has the dtype of the node `owner`, or float32 for None.

    The owner of a subgraph's inputs and outputs is the node that holds the subgraph.
    """

    owner: str | None
    node: ir.Node | None = None
    place: int = 0


class Converter:
    """Finds the endpoints of every float32 tensor once, for any number of conversions."""

    def __init__(self, model: ir.Model, dtype: DType) -> None:
        self.model, self.dtype = model, dtype
        self.made: dict[ir.Value, Endpoint] = {}
        self.read: dict[ir.Value, list[Endpoint]] = defaultdict(list)
        # node: why it cannot take the dtype
        self.unsupported: dict[str, str] = {}
        self._visit(model.graph, INTERFACE)

    def owners(self, value: ir.Value) -> Iterator[str | None]:
        if value in self.made:
            yield self.made[value].owner
        yield from (end.owner for end in self.read[value])

    def convert(
        self,
        blocked: Collection[str],
        interface: Mapping[str, DType],
        bounds: Collection[str] = (),
        unreached: Collection[str] = (),
    ) -> ir.Model:
        """Convert a clone, but for the `blocked` nodes and the ports that `interface` lacks.

        The constants in `bounds` stop at the dtype's largest value, for its own nodes alone.
        The nodes in `unreached` do not keep a weight in float32 that they share with others.
        """
        model, dtype = clone(self.model), self.dtype
        nodes = dict(zip(nodes_of(self.model.graph), nodes_of(model.graph), strict=True))
        values, new = values_of(model.graph), Builder(model.graph)

        def dtype_at(end: Endpoint, x: ir.Value) -> DType:
            if end.owner == INTERFACE:
                return interface.get(str((end.node.outputs[0] if end.node else x).name), FLOAT32)
            is_wide = end.owner is None or end.owner in blocked or end.owner in self.unsupported
            return FLOAT32 if is_wide else dtype

        def stored(x: ir.Value, array: Array, wanted: DType) -> Array:
            is_bound = x.name in bounds and wanted is dtype
            return rounded(saturated(array, float(dtype.max or 0)) if is_bound else array, wanted)

        def serve_readers(original: ir.Value) -> None:
            """Cast a tensor once for each dtype that it is read in. A small constant is copied."""
            x, array = values[str(original.name)], array_of(original)
            needs = [(end, dtype_at(end, x)) for end in self.read[original]]
            wanted = {needed for _, needed in needs}
            if is_weight(x) and x.name not in bounds:
                wanted = {needed for end, needed in needs if end.owner not in unreached} or wanted
            if array is not None and len(wanted) == 1:
                store(x, stored(x, array, *wanted))
            copies = {dtype_of(x): x}
            for end, needed in needs:
                if needed not in copies and (array is None or is_weight(x)):
                    copies[needed] = new.cast(x, needed)
                elif needed not in copies and array is not None:
                    copies[needed] = new.constant(stored(x, array, needed), f"{x.name}_{needed}")
                if end.node and copies[needed] is not x:
                    nodes[end.node].replace_input_with(end.place, copies[needed])

        for x, end in self.made.items():
            set_dtype(values[str(x.name)], own := dtype_at(end, x))
            if end.node is not None and end.owner is not None:
                _set_dtype_attribute(nodes[end.node], own)
        for graph, twin in zip(self.model.graphs(), list(model.graphs()), strict=True):
            for x in filter(self.read.get, [*graph.inputs, *graph.initializers.values()]):
                serve_readers(x)
            new.insert_first(twin)
        for node, copy in nodes.items():
            for x in filter(self.read.get, node.outputs):
                serve_readers(x)
            new.insert_after(copy)
        return model

    def _visit(self, graph: ir.Graph, holder: str) -> None:
        self.made |= dict.fromkeys(floats(graph.inputs), Endpoint(holder))
        for node in graph:
            for subgraph in subgraphs_of(node):
                self._visit(subgraph, str(node.name))
            is_last = op_of(node) == "Identity" and node.outputs[0].is_graph_output()
            owner = holder if is_last else str(node.name)
            inputs, outputs, obstacle = self._convertible(node)
            if obstacle and owner != INTERFACE:
                self.unsupported[owner] = obstacle
            for index, x in enumerate(node.inputs):
                if x and is_float(x) and op_of(node) not in _TAKE_ANY:
                    self.read[x].append(Endpoint(owner if index in inputs else None, node, index))
            for index, y in enumerate(node.outputs):
                if is_float(y):
                    self.made[y] = Endpoint(owner if index in outputs else None, node, index)

    def _convertible(self, node: ir.Node) -> tuple[Collection[int], Collection[int], str | None]:
        """Return the inputs and outputs that take the node's dtype, or why it cannot change."""
        op, opset = op_of(node), self.model.opset_imports.get(node.domain, 0)
        if (signature := signature_at(self.model, node)) is None:
            return (), (), f"the dtypes that {node.op_type} takes are not known"
        if op == "BitCast":
            return (), (), "it reads or writes a float's bits"
        if op in ("RandomNormal", "RandomUniform"):
            return (), (), f"runtimes draw no {self.dtype} numbers"
        tensors = (a.value for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR)
        if op != "ConstantOfShape" and any(each.dtype == ir.DataType.FLOAT for each in tensors):
            return (), (), "it holds float32 tensors in its attributes"
        if any(x and x.name and not dtype_of(x) for x in (*node.inputs, *node.outputs)):
            return (), (), "it takes or gives a sequence, or a value of unknown dtype"

        def admitting(values: Sequence[ir.Value | None], names: tuple[str, ...]) -> dict[int, str]:
            places = {i: variable_at(names, i) or "V" for i, x in enumerate(values) if is_float(x)}
            return {i: v for i, v in places.items() if self.dtype in signature.admitted.get(v, ())}

        inputs = admitting(node.inputs, signature.inputs)
        inputs = {i: v for i, v in inputs.items() if i not in _EXACT_INPUTS.get(op, ())}
        is_stated = op in (*_STATED_BY, *CONTROL_FLOW, "ConstantOfShape")
        outputs = admitting(node.outputs, signature.outputs)
        if not is_stated and not set(outputs.values()) <= set(inputs.values()):
            return (), (), f"no input of {node.op_type} decides the dtype of each output"
        if results := floats(node.outputs):
            is_supported = results[0].index() in outputs
        else:
            is_supported = bool(inputs) or op in _TAKE_ANY or not floats(node.inputs)
        if not is_supported:
            return (), (), f"{node.op_type} has no {self.dtype} form at opset {opset}"
        return inputs, outputs, None


def at_best_opset(model: ir.Model, dtype: DType) -> ir.Model:
    """Choose the oldest opset that lets the most nodes take the dtype. Only bfloat16 came late."""
    own = model.opset_imports.get("", 0)
    nodes = [node for node in nodes_of(model.graph) if not node.domain and floats(node.outputs)]

    def supported(opset: int) -> int:
        found = (signature_of("", node.op_type, opset) for node in nodes)
        return sum(
            dtype in s.admitted.get(variable_at(s.outputs, 0) or "V", ()) for s in found if s
        )

    later = [opset for opset in _BFLOAT16_OPSETS if opset > own and dtype.name == "bfloat16"]
    for opset in sorted([own, *later], key=lambda opset: -supported(opset)):
        if (raised := at_opset(model, opset)) is not model or opset == own:
            break
    return raised


def _set_dtype_attribute(node: ir.Node, dtype: DType) -> None:
    if key := _STATED_BY.get(op_of(node)):
        node.attributes[key] = ir.AttrInt64(key, dtype.to("onnx"))
    elif op_of(node) == "ConstantOfShape":
        fill = attribute(node, "value", ir.Tensor(np.zeros(1))).numpy()
        node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(rounded(fill, dtype)))
