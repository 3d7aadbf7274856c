"""Hold each node's dtypes to its op's signature, and to what the file declares."""

from __future__ import annotations

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import nearest
from dltypes.formats.onnx import schemas
from dltypes.formats.onnx.reader import Declared
from dltypes.formats.onnx.schemas import OpSignature, signature_of, variable_at
from dltypes.inference.analysis import Site
from dltypes.inference.node import Node
from dltypes.inference.problems import Problems
from dltypes.inference.values import Value

# ONNX Runtime defines these in the standard domain, at every opset.
_RUNTIME_OPS = frozenset(
    """Affine Crop DynamicSlice GRUUnit GivenTensorFill ImageScaler LayerNormalization
    MeanVarianceNormalization MemcpyFromHost MemcpyToHost ParametricSoftplus Scale ScaledTanh
    SimplifiedLayerNormalization ThresholdedRelu""".split()
)
_CONTAINER_OPS = ("Sequence", "Optional", "ConcatFromSequence", "SplitToSequence")


def output_dtypes(node: Node, problems: Problems) -> list[DType | None] | None:
    """Each that the signature settles. None if the node is too broken for its rule."""
    domain = node.stored.domain
    signature = signature_of(domain, node.op, node.opset)
    if signature is None:
        is_standard = domain in schemas.newest_opsets()
        if is_standard and node.op not in _RUNTIME_OPS and not node.op.endswith("_TRT"):
            _report_unknown_op(node, problems)
            return None
        return [None] * node.output_count
    count, last = len(node.inputs), signature.inputs[-1]
    if count < signature.min_inputs or (count > len(signature.inputs) and last[-1] not in "*+"):
        message = f"{node.op} does not take {count} inputs at opset {node.opset}"
        hint = "export at the opset that the nodes were written for; do not just change its number"
        problems.add((node.op, "arity"), node, "invalid-graph", message, hint)
        return None
    if node.op.startswith(_CONTAINER_OPS):
        return [None] * node.output_count
    bound = _bind(node, signature, problems)
    dtypes: list[DType | None] = []
    for index in range(node.output_count):
        variable = variable_at(signature.outputs, index) or ""
        admitted = signature.admitted.get(variable, frozenset())
        dtypes.append(bound.get(variable, next(iter(admitted)) if len(admitted) == 1 else None))
    return dtypes


def _bind(node: Node, signature: OpSignature, problems: Problems) -> dict[str, DType | None]:
    first: dict[str, Value] = {}
    bound: dict[str, DType | None] = {}
    for index, value in enumerate(node.inputs):
        variable = variable_at(signature.inputs, index)
        if value is None or value.dtype is None or variable is None:
            continue
        other = first.setdefault(variable, value)
        bound.setdefault(variable, value.dtype)
        if other.dtype is not value.dtype:
            _report_mixed(node, other, value, problems)
            # The data's own type is the likelier one, and spares later nodes a finding.
            bound[variable] = next((v.dtype for v in (other, value) if not _is_suspect(v)), None)
        elif value.dtype not in signature.admitted[variable] and value.length is None:
            _report_not_admitted(node, value.dtype, variable, index, signature, problems)
    return bound


def _is_cast(value: Value) -> bool:
    return value.producer is not None and value.producer.op == "Cast"


def _is_suspect(value: Value) -> bool:
    return _is_cast(value) or not value.from_data


def _report_mixed(node: Node, a: Value, b: Value, problems: Problems) -> None:
    cause = "mixed", frozenset((a.dtype, b.dtype))
    for cast, other in ((a, b), (b, a)):
        if cast.producer and _is_cast(cast) and not _is_cast(other):
            site = Site(cast.producer.label, f"Cast to {cast.dtype}", cast.producer.source_line())
            message = (
                f"a Cast gives {cast.dtype}, but `{node.stored.label}` joins it with {other.dtype}"
            )
            problems.add_at(cause, site, "stale-cast", message, _recast(other.dtype))
            return
    message = f"{node.op} takes one dtype, but gets {a.dtype} and {b.dtype}"
    problems.add(cause, node, "mixed-types", message, "cast one input, or convert the weight too")


def _recast(dtype: DType | None) -> str:
    return f"set the Cast's `to` to {dtype}; a tool that changed the model's dtype left it behind"


def _report_not_admitted(
    node: Node, dtype: DType, variable: str, index: int, signature: OpSignature, problems: Problems
) -> None:
    substitute = nearest(dtype, signature.admitted[variable])
    choices = " or ".join(d.name for d in DTYPES.values() if d in signature.admitted[variable])
    hint = f"cast that input to {substitute or choices}"
    for opset in schemas.opsets_of(node.stored.domain, node.op):
        later = signature_of(node.stored.domain, node.op, opset)
        admitted = later.admitted.get(variable_at(later.inputs, index) or "", ()) if later else ()
        if opset > node.opset and dtype in admitted:
            hint = f"export at opset {opset} or later, or {hint}"
            break
    message = f"{node.op} does not admit {dtype} at opset {node.opset}"
    problems.add((node.op, dtype), node, "unsupported-dtype", message, hint)


def _report_unknown_op(node: Node, problems: Problems) -> None:
    message, hint = f"ONNX has no op {node.op}", "rewrite it with ops that ONNX has"
    if opsets := schemas.opsets_of(node.stored.domain, node.op):
        message += f" at opset {node.opset}"
        hint = f"export at opset {opsets[0]} or later"
    problems.add((node.op, "unknown"), node, "invalid-graph", message, hint)


def check_declared(node: Node, value: Value, declared: Declared | None, problems: Problems) -> None:
    """What inference cannot tell is taken from the declaration, but never a dim."""
    if declared is None:
        return
    if value.dims is None and value.length is None and not declared.sequence:
        is_custom = signature_of(node.stored.domain, node.op, node.opset) is None
        if is_custom and declared.dims is not None:
            value.dims = tuple(node.unknown_size() for _ in declared.dims)
    if value.dtype is None or declared.dtype in (None, value.dtype):
        value.dtype = value.dtype or declared.dtype
        return
    message = (
        f"`{declared.name}` is declared as {declared.dtype}, but {node.op} gives {value.dtype}"
    )
    cause = "mixed", frozenset((value.dtype, declared.dtype))
    if node.op == "Cast":
        problems.add(cause, node, "stale-cast", message, _recast(declared.dtype))
        value.dtype = declared.dtype
    else:
        hint = f"declare it as {value.dtype}, or add a Cast"
        problems.add(cause, node, "false-declaration", message, hint)
