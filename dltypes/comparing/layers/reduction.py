"""Write two regions as models of their own, which take the same inputs."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from dltypes.comparing.layers.graph import renamed
from dltypes.comparing.layers.layouts import Layout, Shape
from dltypes.comparing.layers.regions import Region
from dltypes.core.ports import unique_name
from dltypes.errors import RunError
from dltypes.ir.anonymize import scrub
from dltypes.ir.arrays import element_type, from_array
from dltypes.ir.serialize import MAX_EMBEDDED_BYTES
from dltypes.protocols import Array

FILES = "a.onnx", "b.onnx", "inputs.npz"
_OLDEST_IR = 4


class Source(NamedTuple):
    """The tensor of A that one of B's stands for."""

    name: str
    layout: Layout


def write_reduced(
    a: Region, b: Region, sources: Mapping[str, Source], result: Layout | None, folder: Path
) -> None:
    """Both have A's layout at their ports. `result` takes A's result to B's, if any layout does."""
    shared = {name: sources[name] for name in b.inputs if _follows(a, b, name, sources.get(name))}
    taken = {name for each in (a, b) for name in (*each.run.graph.makers, *each.constants)}
    taken |= {*a.inputs, *b.inputs}
    names = dict.fromkeys([*a.inputs, *(source.name for source in shared.values())])
    values = {name: x for name in names if isinstance(x := a.run[name], np.ndarray)}
    ports = {name: unique_name(f"x{index}", taken, "_") for index, name in enumerate(values)}
    output = unique_name("y", taken, "_")
    # A file has no place for the dtypes that NumPy lacks, and `compare` casts these back.
    saved = {
        ports[n]: x if x.dtype.kind != "V" else x.astype(np.float32) for n, x in values.items()
    }
    np.savez(folder / FILES[2], **saved)  # type: ignore[arg-type]
    inputs = [_declared(ports[name], x) for name, x in values.items()]

    ours = _Writer(a, taken)
    ours.names.update(ports)
    ours.write(inputs, output, None, a.run[a.end].shape, folder / FILES[0])
    theirs = _Writer(b, taken)
    for name, source in shared.items():
        like = b.run[name]
        own = theirs.rearranged(
            ports[source.name], values[source.name].shape, source.layout, like.shape
        )
        if like.dtype != values[source.name].dtype:
            own = theirs.add("Cast", [own], to=element_type(like))
        theirs.names[name] = own
    theirs.write(inputs, output, result and result.inverse, a.run[a.end].shape, folder / FILES[1])


def _follows(a: Region, b: Region, name: str, source: Source | None) -> bool:
    """Whether B's tensor is A's in another layout or dtype. If not, it is stored in B's file."""
    if source is None or not isinstance(like := b.run[name], np.ndarray):
        return False
    with np.errstate(all="ignore"):
        moved = source.layout.apply(a.run[source.name], like.shape).astype(like.dtype)
    return moved.tobytes() == like.tobytes()


def _declared(name: str, x: Array, shape: Shape | None = None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(x), x.shape if shape is None else shape)


class _Writer:
    def __init__(self, region: Region, taken: set[str]) -> None:
        self._region, self._taken = region, taken
        self._graph = onnx.GraphProto(name="reduced")
        self.names: dict[str, str] = {}

    def add(self, op: str, inputs: list[str], **attributes: object) -> str:
        output = unique_name(f"dltypes_{op}", self._taken, "_")
        self._graph.node.append(
            helper.make_node(op, inputs, [output], output, None, None, None, **attributes)
        )
        return output

    def rearranged(self, name: str, own: Shape, layout: Layout, shape: Shape) -> str:
        if not layout.keeps_order:
            name = self.add(
                "Transpose", [self._reshaped(name, own, layout.shape)], perm=layout.perm
            )
            own = layout.transposed
        return self._reshaped(name, own, shape)

    def write(
        self,
        inputs: list[onnx.ValueInfoProto],
        output: str,
        layout: Layout | None,
        shape: Shape,
        path: Path,
    ) -> None:
        region, graph = self._region, self._graph
        stored = [name for name in (*region.inputs, *region.constants) if name not in self.names]
        size = 0
        for name in stored:
            if not isinstance(value := region.run[name], np.ndarray):
                raise RunError(f"`{name}` is a sequence")
            if (size := size + value.nbytes) > MAX_EMBEDDED_BYTES:
                raise RunError("the layer's weights are too large for one file")
            graph.initializer.append(from_array(np.asarray(value), name))
        for step in region.steps:
            node = renamed(step.proto, self.names)
            for index, name in enumerate(step.proto.output):
                if name in region.inputs:  # Another of its results is paired, and is fed.
                    node.output[index] = unique_name(f"{name}_unused", self._taken, "_")
            graph.node.append(node)
        end, result = self.names.get(region.end, region.end), region.run[region.end]
        if layout:
            end = self.rearranged(end, result.shape, layout, shape)
        graph.node.append(helper.make_node("Identity", [end], [output]))
        graph.input.extend(inputs)
        graph.output.append(_declared(output, result, shape if layout else None))
        whole = region.run.graph.model
        model = onnx.ModelProto(graph=graph, opset_import=whole.opset_import)
        model.ir_version, model.producer_name = max(whole.ir_version, _OLDEST_IR), "dltypes"
        scrub(model)
        path.write_bytes(model.SerializeToString())

    def _reshaped(self, name: str, own: Shape, shape: Shape) -> str:
        if own == shape:
            return name
        dims = unique_name("dltypes_shape", self._taken, "_")
        self._graph.initializer.append(from_array(np.array(shape, np.int64), dims))
        return self.add("Reshape", [name, dims])
