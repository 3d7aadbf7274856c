"""A TFLite graph as ONNX, with one rule for each builtin op. It needs no runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from dltypes.core.ports import MAX_NESTING
from dltypes.core.signature import Signature
from dltypes.errors import FileError, RunError, excerpt
from dltypes.formats import MALFORMED
from dltypes.formats.tflite.model import Model, Operator, Subgraph
from dltypes.formats.tflite.tensor import Tensor
from dltypes.ir.dtypes import data_type
from dltypes.ir.untranslatable import OUTSIDE, Refusal, as_error
from dltypes.protocols.proofs import Operand, Origin
from dltypes_litert.to_onnx import rules  # noqa: F401  (they fill RULES)
from dltypes_litert.to_onnx.builder import GraphBuilder, ints
from dltypes_litert.to_onnx.op import RULES, Activation, Op, Scope, Shared
from dltypes_litert.to_onnx.weights import Unsupported

# An op with no rule keeps its name, in this domain. A proof goes on past it.
UNTRANSLATED = "tflite"
_MAX_OPS = 200_000
_MAX_SHOWN = 8
# These move the parts of a complex number alike.
_MOVING = frozenset(
    """CONCATENATION EXPAND_DIMS GATHER PACK PAD RESHAPE REVERSE_V2 SLICE SPLIT SPLIT_V SQUEEZE
    STRIDED_SLICE TILE TRANSPOSE UNPACK""".split()
)
_ON_COMPLEX = frozenset("COMPLEX_ABS IMAG REAL RFFT2D SHAPE".split())


def translate(model: Model, signature: Signature) -> tuple[ir.Model, Shared]:
    """With the nodes that only a proof needs. `signature` has a symbol for every input dim."""
    entry = model.entries[signature.name]
    inputs, outputs = dict(entry.inputs), dict(entry.outputs)
    for name, tensor in (*inputs.items(), *outputs.items()):
        if tensor.dtype.kind in ("complex", "opaque"):
            raise as_error([Refusal(f"the dtype {tensor.dtype}", name, OUTSIDE)])
    graph = ir.Graph([], [], nodes=[], name="main")
    new = GraphBuilder(graph, set(inputs))
    scope = Scope(Shared(model, new, _inline), entry.graph)
    for name, spec in signature.inputs.items():
        dims = [dim if isinstance(dim, int) else str(dim) for dim in spec.shape or ()]
        value = ir.Value(name=name, type=ir.TensorType(data_type(inputs[name].dtype)))
        value.shape = None if spec.rank is None else ir.Shape(dims)
        graph.inputs.append(value)
        scope.held[inputs[name]] = Activation(value)
    with new.inside(graph):
        _walk(scope)
        results = [_result(scope, outputs[name]) for name in signature.outputs]
    for value, name in zip(results, signature.outputs, strict=True):
        value.dtype = data_type(outputs[name].dtype)
    graph.outputs.extend(results)
    graph.opset_imports[""] = new.opset
    if scope.shared.refusals:
        graph.opset_imports[UNTRANSLATED] = 1
    ir_version = {18: 8, 20: 9, 21: 10}[new.opset]
    return ir.Model(graph, ir_version=ir_version, producer_name="dltypes"), scope.shared


def _inline(outer: Scope, graph: Subgraph, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    if outer.depth >= MAX_NESTING:
        raise FileError(f"its subgraphs call each other over {MAX_NESTING} levels deep")
    held = zip(graph.inputs, map(Activation, arguments), strict=True)
    scope = replace(outer, graph=graph, depth=outer.depth + 1, held=dict(held), handles={})
    origin = outer.shared.new.origin
    _walk(scope)
    outer.shared.new.origin = origin
    return [scope.stored(tensor) for tensor in graph.outputs]


def _result(scope: Scope, tensor: Tensor) -> ir.Value:
    """Each output gets a value of its own."""
    try:
        return scope.shared.new("Identity", scope.stored(tensor))
    except Unsupported as error:
        raise RunError(f"output `{tensor.name}` cannot be converted: {error}") from None


def _walk(scope: Scope) -> None:
    shared, new = scope.shared, scope.shared.new
    for stored in scope.graph.operators:
        shared.count += 1
        if shared.count > _MAX_OPS:
            raise FileError(f"it unfolds to over {_MAX_OPS:,} ops, which is the limit")
        operands = [_operand(scope, x) for x in stored.inputs if x]
        new.origin = origin = Origin(stored.name, stored.op, operands)
        try:
            _apply(scope, stored)
        except (Unsupported, *MALFORMED) as error:
            new.origin = origin
            why = str(error) if isinstance(error, Unsupported) else "it has an unknown form"
            _leave(scope, stored, why)


def _apply(scope: Scope, stored: Operator) -> None:
    if stored.is_custom or stored.op not in RULES:
        raise Unsupported
    new, mark = scope.shared.new, len(scope.shared.new.pending)
    is_complex = any(x and x.dtype.kind == "complex" for x in (*stored.inputs, *stored.outputs))
    if is_complex and stored.op not in _MOVING | _ON_COMPLEX:
        raise Unsupported("it computes with complex numbers")
    parts = (0, 1) if is_complex and stored.op in _MOVING else (None,)
    ops = [Op(scope, stored, part) for part in parts]
    found = [RULES[stored.op](op) for op in ops]
    columns = [[each] if isinstance(each, ir.Value) else each for each in found if each is not None]
    for tensor, *pair in zip(stored.outputs, *columns, strict=True) if columns else ():
        if len(pair) > 1:
            pair = [new("Concat", *(new("Unsqueeze", x, ints(-1)) for x in pair), axis=-1)]
        ops[0].hold(tensor, pair[0])
    made = set(new.pending[mark:])
    for tensor in stored.outputs:
        held = scope.held.get(tensor)
        if isinstance(held, Activation) and held.value.producer() in made and tensor.name:
            held.value.name = new.value(tensor.name).name


def _leave(scope: Scope, stored: Operator, why: str) -> None:
    new, what = scope.shared.new, f"{'the custom op ' if stored.is_custom else ''}{stored.op}"
    hint = "convert the model that this file was made from"
    scope.shared.refusals.append(Refusal(f"{what} ({why})" if why else what, stored.name, hint))
    known = (scope.held.get(x) for x in stored.inputs if x)
    inputs = [held.value for held in known if isinstance(held, Activation)]
    outputs = [new.value(tensor.name) for tensor in stored.outputs] or [new.result(stored.op)]
    new.origin = new.origin._replace(gap=why or None)
    new.add(stored.op, inputs, outputs)
    new.pending[-1].domain = UNTRANSLATED
    scope.held |= zip(stored.outputs, map(Activation, outputs), strict=False)


def _operand(scope: Scope, tensor: Tensor) -> Operand:
    held, data = scope.held.get(tensor), tensor.data
    if isinstance(held, Activation) and tensor.dtype.kind != "complex":
        return Operand(held.value.name, str(replace(tensor.spec, quantization=None)))
    code = {"int32": "i", "int64": "q"}.get(tensor.dtype.name)
    if data and code and len(tensor.sizes) < 2 and not tensor.spec.quantization:
        count = data.size * 8 // (tensor.dtype.bits or 8)
        if count <= _MAX_SHOWN:
            return Operand(None, str(list(data.unpack(f"{count}{code}", 0))))
    return Operand(None, excerpt(str(replace(tensor.spec, quantization=None))))
