"""A whole model: its weights, what in it has no lowering, and running it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import ONNX_CODES
from dltypes.core.finding import Finding
from dltypes.errors import DLTypesError, RunError, UsageError, listing, root_cause
from dltypes.formats.blob import beside, open_blob
from dltypes.formats.onnx.outline import without_raw_data
from dltypes.formats.protobuf import Message
from dltypes.ir.arrays import element_type, to_array
from dltypes.lowering import layout, ops, preflight, ranges  # noqa: F401  (`ops` fills the table)
from dltypes.lowering.fusion import with_fusions
from dltypes.lowering.graph import Context, Node, domain_name, graph_of
from dltypes.lowering.interpreter import OWN_LOWERING, Runner
from dltypes.lowering.primitives import Primitives, Unsupported, target
from dltypes.lowering.subbyte import CARRIERS, carrier
from dltypes.lowering.tensor import Tensor, Transposed
from dltypes.protocols import Array

ORDINARY = frozenset(
    DTYPES[name]
    for name in """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32
    float64""".split()
)
FLOAT8 = frozenset(DTYPES[f"float8_{name}"] for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"))
SMALL_INTEGERS = frozenset(dtype for dtype in CARRIERS if dtype.kind == "integer")
UNDER_8_BITS = frozenset(CARRIERS)
# An integer table with more elements is stored in the result, and not folded into its code.
_MAX_FOLDED = 64


class Program:
    """A model that is ready to be run on any framework's primitives.

    `custom` has the user's own lowerings. `dims` has the fixed sizes of tensors, as inferred.
    """

    def __init__(
        self,
        source: Path | onnx.ModelProto,
        custom: Mapping[tuple[str, str], Callable[..., Any]] | None = None,
        dims: Mapping[str, Sequence[int | None]] | None = None,
    ) -> None:
        self._path = source if isinstance(source, Path) else None
        model, self._spans = _read(source) if isinstance(source, Path) else (source, {})
        self._custom, self._dims = custom or {}, dims or {}
        self._context = Context(
            {domain_name(entry.domain): entry.version for entry in model.opset_import},
            {(domain_name(f.domain), f.name, f.overload): f for f in model.functions},
            str(self._path.parent) if self._path else "",
        )
        self.graph = graph_of(model.graph, self._context, with_constants=False)
        types = {value.name: value.type for value in (*model.graph.input, *model.graph.output)}
        # An output need not declare a type.
        typed = (name for name in self.graph.outputs if types[name].WhichOneof("value"))
        self._types = {name: types[name] for name in (*self.graph.inputs, *typed)}
        self._undeclared = _undeclared_containers(model)
        self._sparse = [tensor.values.name for tensor in model.graph.sparse_initializer]
        self._stored = self._take_stored(model.graph)
        self.hwio_shapes: dict[str, tuple[int, ...]] = {}
        is_overridden = any(not domain for domain, _ in self._custom)
        self._fused = self.graph if is_overridden else with_fusions(self.graph)
        self.dtypes = {name: _dtype_of(kind) for name, kind in self._types.items()}
        self.dtypes |= {name: ONNX_CODES.get(t.data_type) for name, t in self._stored.items()}

    def _take_stored(self, proto: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
        """Return the weights and the tables. Other initializers become constants of the graph."""
        used, settings = set(self.graph.free), preflight.settings(self.graph)
        del self.graph.free
        stored = {}
        for tensor in (tensor for tensor in proto.initializer if tensor.name in used):
            dtype, count = ONNX_CODES.get(tensor.data_type), math.prod(tensor.dims)
            is_large = bool(tensor.dims) if dtype and dtype.eps else count > _MAX_FOLDED
            if is_large and tensor.name not in settings:
                stored[tensor.name] = tensor
            else:
                self.graph.constants[tensor.name] = self._array(tensor)
        return stored

    def _array(self, tensor: onnx.TensorProto) -> Array:
        dtype, span = ONNX_CODES.get(tensor.data_type), self._spans.get(tensor.name)
        place = None if span is None or self._path is None else (self._path, *span)
        if self._path and tensor.data_location == onnx.TensorProto.EXTERNAL and dtype:
            # `onnx` refuses the links that a Hugging Face cache is made of.
            info = {entry.key: entry.value for entry in tensor.external_data}
            file = beside(self._path.parent, info.get("location", ""))
            place = file, int(info.get("offset", 0)), dtype.nbytes(tensor.dims)
        if place is None:
            return to_array(tensor)
        data = np.fromfile(place[0], np.uint8, place[2], offset=place[1])
        if dtype and (dtype.bits or 0) >= 8:
            return np.asarray(data.view(dtype.to("numpy")).reshape(tensor.dims))
        packed = onnx.TensorProto(
            data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes()
        )
        return to_array(packed)

    def store_kernels_as_hwio(self) -> None:
        """Let `weights` give convolutions' kernels in that layout, so that no call transposes them.

        `run` takes either layout, and tells them apart by their shapes.
        """
        for name in preflight.only_kernels(self.graph) & self._stored.keys():
            dims = tuple(self._stored[name].dims)
            if len(dims) > 2 and (shape := (*dims[2:], dims[1], dims[0])) != dims:
                self.hwio_shapes[name] = shape

    def weights(self) -> Iterator[tuple[str, Array, bool]]:
        """Read the weights one at a time, each with whether it can be trained."""
        for name, tensor in self._stored.items():
            dtype, array = ONNX_CODES[tensor.data_type], self._array(tensor)
            array = array.astype(CARRIERS[dtype].to("numpy")) if dtype in CARRIERS else array
            if name in self.hwio_shapes:
                order = layout.inverse(layout.outputs_last(array.ndim))
                array = np.ascontiguousarray(array.transpose(order))
            yield name, array, dtype.eps is not None and (dtype.bits or 0) >= 16

    @property
    def takes_only_tensors(self) -> bool:
        return all(kind.HasField("tensor_type") for kind in self._types.values())

    def obstacles(self, dtypes: Collection[DType], framework: str) -> list[Finding]:
        """Report all that has no lowering into a framework that has those dtypes."""
        nodes = list(preflight.all_nodes(self.graph))
        gaps = {node: preflight.missing_lowering(node, self._custom) for node in nodes}
        hint = f"replace it in the model, or {OWN_LOWERING}"
        found = [
            finding
            for gap in dict.fromkeys(filter(None, gaps.values()))
            for finding in _by_op(
                [n for n in nodes if gaps[n] == gap], "no-lowering", f"has no lowering {gap}", hint
            )
        ]
        titles = {node.name: node.title for node in nodes}
        found = [replace(each, missing_op=titles[str(each.where)]) for each in found]
        places = list(self.dtypes.items())
        places += [(n.name, dtype) for n in nodes for dtype in preflight.dtypes_made(n)]
        places += [(n, ONNX_CODES.get(element_type(a))) for n, a in self.graph.constants.items()]
        places = [(n, d) for n, d in places if d not in CARRIERS or n in self._types]
        for dtype in dict.fromkeys(d for _, d in places if d and d not in dtypes):
            names = [*dict.fromkeys(name for name, own in places if own is dtype)]
            message = f"{dtype} has no lowering into {framework}, and is used at {listing(names)}"
            found.append(Finding("no-lowering", message, "export it in a wider dtype", names[0]))
        sparse = [name for name, kind in self._types.items() if _dtype_of(kind) is None]
        if sparse := [*sparse, *self._sparse]:
            message = f"{listing(sparse)} is sparse or a map, which has no lowering"
            found.append(Finding("no-lowering", message, "export it as a dense tensor", sparse[0]))
        for name in self._undeclared:
            message = f"the output `{name}` is no tensor, and declares no type"
            found.append(Finding("no-lowering", message, "declare its type in the graph", name))
        return found

    def shaped_by_values(self, *, only_axes: bool) -> list[Finding]:
        """Report the nodes that stop a tracer that cannot take shapes or axes from values."""
        return _by_op(
            list(preflight.shaped_by_values(self.graph, only_fixed=only_axes)),
            "value-shaped",
            f"takes {'an axis or a step' if only_axes else 'a shape'} from the values of an input",
            "make that input a constant, or compute with a mask of a fixed shape",
        )

    @property
    def is_random(self) -> bool:
        return any(map(preflight.is_random, self.graph.nodes))

    def run(
        self,
        primitives: Primitives,
        inputs: Sequence[Any],
        weights: Mapping[str, Any],
        observe: Callable[[str, Any], None] | None = None,
        analysis: ranges.RangeAnalysis | None = None,
    ) -> tuple[Any, ...]:
        """Run on the framework's own tensors. A sequence is a list, and an absent value is None.

        `observe` gets the name of each tensor of the main graph, and its values as an array.
        """
        if len(inputs) != len(self.graph.inputs):
            raise UsageError(
                f"the model takes {listing(self.graph.inputs, 20)}, and got {len(inputs)} inputs"
            )

        def wrapped(value: Any, name: str) -> Any:
            if isinstance(value, list | tuple):
                return [wrapped(member, name) for member in value]
            if value is None:
                return None
            dtype = self.dtypes[name]
            if dtype in CARRIERS and name not in self._stored:
                value = _cast_port(name, value, carrier(dtype))
            x = Tensor(value, dtype)  # type: ignore[arg-type]
            if analysis:
                analysis.note(x, analysis.given.get(name))
            is_hwio = name in self.hwio_shapes and x.shape == self.hwio_shapes[name]
            return Transposed(x, layout.outputs_last(x.rank)) if is_hwio else x

        def fits(value: Any) -> bool:
            if isinstance(value, list):
                return all(map(fits, value))
            return value is None or analysis is None or analysis.fits(value)

        def unwrapped(value: Any, name: str) -> Any:
            if isinstance(value, list):
                return [unwrapped(member, name) for member in value]
            if value and value.dtype in CARRIERS:
                return _cast_port(name, value.native, value.dtype)
            return value and value.native

        def made(name: str, value: Any) -> None:
            if isinstance(value, Tensor) and not value.is_host and name in self._dims:
                _refine(value, self._dims[name])
            if observe and isinstance(value, Tensor):
                observe(name, value.read())

        tokens = target.set(primitives), ranges.analysis.set(analysis)
        try:
            scope = {name: wrapped(weights[name], name) for name in self._stored}
            given = list(map(wrapped, inputs, self.graph.inputs))
            results = Runner(self._custom).run(self._fused, given, scope, made)
            if analysis:
                analysis.fitting = list(map(fits, results))
            return tuple(map(unwrapped, results, self.graph.outputs))
        finally:
            target.reset(tokens[0])
            ranges.analysis.reset(tokens[1])


def _cast_port(name: str, x: Any, dtype: DType) -> Any:
    try:
        return target.get().cast(x, dtype)
    except Unsupported as error:
        raise RunError(f"at `{name}`, {error}", "export it in a wider dtype") from None


def _refine(x: Tensor, dims: Sequence[int | None]) -> None:
    if not isinstance(x, Transposed):
        target.get().refine(x.data, dims)
    elif len(dims) == x.rank:
        _refine(x.stored, [dims[axis] for axis in layout.inverse(x.order)])
    vars(x).pop("shape", None)


def untraceable(program: Program, trace: Callable[[], None], *, only_axes: bool) -> list[Finding]:
    """Call `trace` if it may succeed, and say why it did not."""
    if not program.takes_only_tensors:
        message = "it takes or returns a sequence or an optional value"
        return [Finding("export-failed", message, "export it with plain tensors")]
    if found := program.shaped_by_values(only_axes=only_axes):
        return found
    hint = "fix the dims that it names with --input, or state their limits with --require"
    try:
        trace()
    except DLTypesError as error:
        node = getattr(error, "node", None)
        return [Finding("export-failed", error.message, error.hint or hint, node)]
    except Exception as error:
        return [Finding("export-failed", f"tracing failed: {root_cause(error)}", hint)]
    return []


def _by_op(nodes: Sequence[Node], code: str, problem: str, hint: str) -> list[Finding]:
    """Make one finding for each kind of op, which names its nodes."""
    names: dict[str, list[str]] = {}
    for node in nodes:
        names.setdefault(node.title, []).append(node.name)
    return [
        Finding(code, f"{op} {problem}, at {listing(found)}", hint, found[0])
        for op, found in names.items()
    ]


def _read(path: Path) -> tuple[onnx.ModelProto, dict[str, tuple[int, int]]]:
    with open_blob(path) as blob:
        outline, spans = without_raw_data(Message(blob))
    return onnx.ModelProto.FromString(outline), spans


def _undeclared_containers(model: onnx.ModelProto) -> list[str]:
    """Find the outputs that declare no type and so pass for tensors, but are none."""
    names = [value.name for value in model.graph.output if not value.type.WhichOneof("value")]
    if not names:
        return []
    try:
        graph = onnx.shape_inference.infer_shapes(model).graph
    except Exception:  # Its errors have no common class.
        return []
    kinds = {v.name: v.type.WhichOneof("value") for v in (*graph.output, *graph.value_info)}
    return [name for name in names if kinds[name] not in (None, "tensor_type")]


def _dtype_of(kind: onnx.TypeProto) -> DType | None:
    field = kind.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return _dtype_of(getattr(kind, field).elem_type)
    return ONNX_CODES.get(kind.tensor_type.elem_type)
