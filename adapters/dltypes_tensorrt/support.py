"""Hold each node of an ONNX graph to what TensorRT's parser takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import nearest
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.errors import listing
from dltypes.formats.onnx.graph import Model
from dltypes.inference.uses import Survey, Use, every, type_name, untyped
from dltypes.inference.values import Value
from dltypes.protocols.runtimes import Support
from dltypes_tensorrt.operators import MOVING_OPS, operators
from dltypes_tensorrt.restrictions import broken_by
from dltypes_tensorrt.trtexec import command

__all__ = ["command", "judge"]

_MAX_RANK = 8
_FLOAT32, _FLOAT64, _UINT8 = DTYPES["float32"], DTYPES["float64"], DTYPES["uint8"]
# The list gives the dtypes of an op's data. Where that is not its first input, these hold it.
_DATA_INPUTS = {"OneHot": 2, "Where": 1}
_DATA_IS_OUTPUT = frozenset(
    """BlackmanWindow Constant ConstantOfShape HammingWindow HannWindow If Loop RandomNormal
    RandomNormalLike RandomUniform RandomUniformLike Scan""".split()
)
# op: the inputs whose values set the shape of its result
_SHAPING = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (3,),
    "Slice": (1, 2, 4),
    "Tile": (1,),
}


def judge(model: Model, signature: Signature) -> Support:
    main = Survey(model, signature).uses
    uses = list(every(main))
    findings = [*_of_opset(model), *_of_ports(signature)]
    findings += (finding for use in uses for finding in _of_node(use))
    parsed = [use for use in uses if use.title in operators().ops]
    findings += _of_float64(parsed)
    findings += untyped([use for use in parsed if any(v.dtype is None for v in _data(use))])
    return Support(operators().version, [*findings, *_of_shape_inputs(main, signature)])


def _name() -> str:
    return f"TensorRT {operators().version}"


def _of_opset(model: Model) -> Iterator[Finding]:
    opsets, used = operators().opsets, model.opsets.get("")
    # The parser does not refuse another opset, but it may misread an op that has changed.
    if used is not None and used not in opsets:
        message = f"it uses opset {used}, and {_name()} lists {opsets[0]} to {opsets[-1]}"
        yield Finding("target-risk", message, f"export at opset {opsets[-1]} or one near it")


def _of_ports(signature: Signature) -> Iterator[Finding]:
    for role, ports in (("input", signature.inputs), ("output", signature.outputs)):
        for name, spec in ports.items():
            if spec.sequence or (spec.optional and role == "input"):
                problem, hint = "is not a plain tensor", "export it as tensors"
            elif spec.dtype and spec.dtype not in operators().dtypes:
                problem, hint = f"is {spec.dtype}", f"export it as {_instead(spec.dtype)}"
            elif role == "input" and spec.rank is None:
                problem, hint = "has no rank", "declare a shape for it"
            else:
                continue
            message = f"{role} `{name}` {problem}, which {_name()} does not take"
            yield Finding("target-unsupported", message, hint, name)


def _of_node(use: Use) -> Iterator[Finding]:
    listed, at = operators().ops.get(use.op), f"at opset {use.opset}"
    if listed is not None and use.stored.domain:
        # The parser goes by the op's name alone.
        message = f"{_name()} reads {use.title} as ONNX's own {use.op}"
        yield use.finding("target-risk", message, "export it with standard ops, or compare results")
    elif use.is_local_call:
        if use.body is None:
            message = "its functions unfold to too many nodes"
            yield use.finding("target-unchecked", message, "build it with trtexec")
    elif listed is None and _is_plugin(use):
        message = f"{use.title} is for a TensorRT plugin, and those are not listed"
        yield use.finding("target-unchecked", message, "make sure that the plugin is loaded")
    elif listed is None:
        hint = "rewrite it with other ops, or write a plugin for it"
        yield use.finding("target-unsupported", f"{_name()} has no {use.title} {at}", hint)
    else:
        yield from _of_types(use, listed)
        forms = broken_by(use)
        if any(len(value.dims or ()) > _MAX_RANK for value in use.outputs if value):
            forms.append(f"more than {_MAX_RANK} dims")
        for form in forms:
            message = f"{_name()} has no {use.op} with {form} {at}"
            yield use.finding("target-unsupported", message, "export it without that")


def _is_plugin(use: Use) -> bool:
    is_named = "TRT" in use.op.split("_") or use.stored.domain.startswith("trt")
    return is_named or "plugin_version" in use.attributes


def _data(use: Use) -> list[Value]:
    if use.op in ("Cast", "CastLike"):
        values = [use.input(0), *use.outputs]
    elif use.op in _DATA_IS_OUTPUT:
        values = use.outputs
    else:
        values = [use.input(_DATA_INPUTS.get(use.op, 0))]
    return [value for value in values if value]


def _of_types(use: Use, listed: frozenset[DType]) -> Iterator[Finding]:
    """The first dtype that TensorRT lacks altogether, or for this op."""
    has, at = operators().dtypes, f"at opset {use.opset}"
    # A uint8 weight is the exception: the parser reads it for a DequantizeLinear.
    is_exempt = use.op == "DequantizeLinear" and use.is_constant
    if use.op == "QuantizeLinear" and any(v and v.dtype is _UINT8 for v in use.outputs):
        message = f"{_name()} has no QuantizeLinear to uint8 {at}"
        yield use.finding("target-unsupported", message, "quantize to int8, symmetrically")
        return
    for value in (value for value in (*use.inputs, *use.outputs) if value):
        if value.length is not None or (value.dtype and value.dtype not in has):
            hint = f"use {_instead(value.dtype)}" if value.length is None else "use plain tensors"
            message = f"{_name()} has no {use.op} on {type_name(value)} {at}"
            yield use.finding("target-unsupported", message, hint)
            return
    for dtype in (_FLOAT32 if v.dtype is _FLOAT64 else v.dtype for v in _data(use)):
        if dtype is None or dtype in listed or (is_exempt and dtype is _UINT8):
            continue
        hint = f"compute it in {_instead(dtype, listed)}"
        if use.op == "DequantizeLinear":
            hint = "quantize to int8, symmetrically, and leave biases in float"
        if (use.op in MOVING_OPS and dtype is not _UINT8) or is_exempt:
            message = f"{_name()} does not list {dtype} for {use.op} {at}"
            yield use.finding("target-risk", message, f"{hint}, or build it to see")
        else:
            message = f"{_name()} has no {use.op} on {dtype} {at}"
            yield use.finding("target-unsupported", message, hint)
        return


def _instead(dtype: DType | None, choices: frozenset[DType] | None = None) -> str:
    usable = (choices or operators().dtypes) - {_FLOAT64, _UINT8}
    ordinary = [d for d in DTYPES.values() if d in usable and (d.bits or 0) >= 16]
    kin = [d for d in ordinary if dtype and d.kind == dtype.kind]
    found = (dtype and nearest(dtype, kin)) or (kin[-1] if kin else _FLOAT32)
    return found.name if found in usable else " or ".join(sorted(d.name for d in usable))


def _of_float64(uses: Sequence[Use]) -> Iterator[Finding]:
    # Exporters compute scales from sizes in float64, and float32 holds those.
    wide = [u for u in uses if any(v.dtype is _FLOAT64 and v.from_data for v in _data(u))]
    if wide:
        count = f" (at {len(wide):,} nodes)" if len(wide) > 1 else ""
        message = f"{_name()} computes float64 in float32{count}"
        yield wide[0].finding("target-risk", message, "export in float32, and test that")


def _of_shape_inputs(uses: Sequence[Use], signature: Signature) -> Iterator[Finding]:
    """A profile also needs the range of an input's values, where those set a shape."""
    origins = {
        name: {name}
        for name, spec in signature.inputs.items()
        if spec.dtype
        and spec.dtype.kind == "integer"
        and spec.rank in (0, 1)
        and spec.sizes is not None
    }
    shaping: dict[str, None] = {}
    for use in uses:
        sources = [origins.get(name, set()) for name in use.stored.inputs]
        for index in _SHAPING.get(use.title, ()):
            shaping |= dict.fromkeys(sorted(sources[index]) if index < len(sources) else ())
        if use.op not in ("Shape", "Size"):
            origins |= {name: set().union(*sources) for name in use.stored.outputs if name}
    if shaping:
        message = (
            f"the values of {listing(shaping)} set a shape, and the profile has no range for them"
        )
        hint = "add their least, usual and greatest values to trtexec's three shape flags"
        yield Finding("target-unchecked", message, hint, next(iter(shaping)))
