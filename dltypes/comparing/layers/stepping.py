"""Run a graph one node at a time. Its tensors wait on disk, so memory holds only one node's."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from dltypes.comparing.layers.graph import Graph, Step, renamed, subgraphs
from dltypes.errors import RunError
from dltypes.ir.arrays import element_type, from_array
from dltypes.protocols import Array, Feeds, Session, registry

# Bytes. A smaller tensor stays in memory, and a session that has seen a larger one is not kept.
_SMALL, _LARGE = 1 << 12, 1 << 23
_SESSIONS = 48
_OLDEST_IR = 4


class _Spilled(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    size: int


class Run:
    """The tensors of one run. Those that it lacks come from `parent`, which it never changes."""

    def __init__(self, graph: Graph, feeds: Feeds, folder: Path, parent: Run | None = None) -> None:
        self.graph, self._folder, self._parent = graph, folder, parent
        self._held: dict[str, Any] = dict(feeds)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (see `__exit__`)

    def __enter__(self) -> Run:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.clear()
        self._file.close()

    def fork(self) -> Run:
        return Run(self.graph, {}, self._folder, self)

    def __getitem__(self, name: str) -> Any:
        """An array, or a list of them for a sequence."""
        if name in self._held:
            if not isinstance(held := self._held[name], _Spilled):
                return held
            data = np.memmap(self._file, np.uint8, "r", held.offset, (held.size,))
            return np.asarray(data).view(held.dtype).reshape(held.shape)
        if self._parent is not None:
            return self._parent[name]
        if name in self.graph.weights:
            return self.graph.array(self.graph.weights[name])
        # A transposed or dequantized weight is as large as the weight, so it is made when needed.
        value = self.compute(self.graph.makers[name])[name]
        if isinstance(value, np.ndarray) and value.nbytes <= _SMALL:
            self._held[name] = value
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        if not isinstance(value, np.ndarray) or value.nbytes <= _SMALL or value.dtype.hasobject:
            self._held[name] = np.array(value) if isinstance(value, np.ndarray) else value
            return
        old = self._held.get(name)
        has_room = isinstance(old, _Spilled) and old.size == value.nbytes
        offset = self._file.seek(old.offset) if old and has_room else self._file.seek(0, 2)
        self._file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        self._file.flush()
        self._held[name] = _Spilled(offset, value.dtype, value.shape, value.nbytes)

    def advance(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if step.outputs[0] not in self.graph.constant:
                for name, value in self.compute(step).items():
                    self[name] = value

    def compute(self, step: Step, node: onnx.NodeProto | None = None) -> dict[str, Any]:
        """The step's results, from this run's tensors. `node` is a changed form of it."""
        node = node or step.proto
        if step.op == "Constant" and node.attribute[0].name == "value":
            return {step.outputs[0]: self.graph.array(node.attribute[0].t)}
        values = {name: self[name] for name in step.reads}
        if step.op == "Identity":
            x = values[step.reads[0]]
            return {step.outputs[0]: np.array(x) if isinstance(x, np.ndarray) else x}
        try:
            results = _run(self.graph.model, node, values)
        except RunError as error:
            raise RunError(f"{step.place} does not run alone: {error.message}") from error
        return dict(zip(step.outputs, results, strict=True))


def _run(model: onnx.ModelProto, node: onnx.NodeProto, values: Mapping[str, Any]) -> list[Any]:
    """Like nodes get the same names, and their weights as inputs, so they share a session."""
    outputs = list(filter(None, node.output))
    if not list(subgraphs(node)):
        names = {name: f"t{index}" for index, name in enumerate([*values, *outputs])}
        bare = onnx.NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
        bare.input[:], bare.output[:] = node.input, node.output
        node, values = renamed(bare, names), {names[name]: x for name, x in values.items()}
        outputs = [names[name] for name in outputs]
    graph = onnx.GraphProto(name="step", node=[node])
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    feeds, size = {}, 0
    for name, x in values.items():
        if isinstance(x, np.ndarray) and not _is_plain(x):
            graph.initializer.append(from_array(x, name))
            size += _LARGE
        else:
            graph.input.append(_declared(name, x))
            feeds[name] = x
            size += x.nbytes if isinstance(x, np.ndarray) else 0
    alone = onnx.ModelProto(graph=graph, opset_import=model.opset_import)
    alone.ir_version = max(model.ir_version, _OLDEST_IR)
    session = (_open if size >= _LARGE else _kept)(alone.SerializeToString())
    try:
        return list(session.run_plain(feeds).values())
    except RunError:
        if not all(isinstance(x, np.ndarray) for x in feeds.values()):
            raise
        return list(session.run(feeds).values())  # It may return a dtype that NumPy lacks.


def _is_plain(x: Array) -> bool:
    return x.dtype.kind in "OU" or (x.dtype.kind in "biufc" and x.dtype.type.__module__ == "numpy")


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, np.ndarray):
        return helper.make_tensor_value_info(name, element_type(value), [None] * value.ndim)
    if not isinstance(value, list):
        raise RunError(f"`{name}` is neither a tensor nor a sequence")
    element = element_type(value[0]) if value else onnx.TensorProto.FLOAT
    return helper.make_tensor_sequence_value_info(name, element, None)


def _open(model: bytes) -> Session:
    return registry.runtime().open_model(model, optimize=False)


_kept = lru_cache(_SESSIONS)(_open)


def along_branches(graph: Graph, feeds: Feeds, folder: Path) -> Graph:
    """With each `If` replaced by the branch that these inputs take, so that its layers show."""
    while choices := [step for step in graph.steps if step.op == "If" and not step.node.domain]:
        needed = graph.behind(step.node.inputs[0] for step in choices)
        with Run(graph, feeds, folder) as run:
            run.advance(step for step in graph.steps if not needed.isdisjoint(step.outputs))
            graph = graph.taking({step: bool(run[step.node.inputs[0]].all()) for step in choices})
    return graph
