"""Hold each node of an ONNX graph to what TensorRT's parser takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import nearest
from dltypes.core.finding import Finding
from dltypes.core.releases import numbers_of
from dltypes.core.signature import Signature
from dltypes.errors import listing
from dltypes.formats.onnx.graph import Model
from dltypes.inference.uses import Survey, Use, every, type_name, untyped
from dltypes.inference.values import Value
from dltypes.protocols.runtimes import Fit, Support
from dltypes_tensorrt.operators import MOVING_OPS, operators, table
from dltypes_tensorrt.restrictions import IGNORED, UNLISTED, broken_by
from dltypes_tensorrt.trtexec import command

__all__ = ["command", "release", "releases"]

_MAX_RANK = 8
# The parser's source has no case for a local function before this release.
_READS_FUNCTIONS = (10, 0)
_FLOAT32, _UINT8 = DTYPES["float32"], DTYPES["uint8"]
_IN_32_BITS = {DTYPES["float64"]: _FLOAT32, DTYPES["int64"]: DTYPES["int32"]}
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


def releases() -> Sequence[str]:
    return table().releases


def release(name: str) -> Release:
    return Release(name)


class Release:
    # The parser does not look at it.
    ir_version = None

    def __init__(self, name: str) -> None:
        self._listed = operators(name)
        self._later = [operators(each) for each in releases()[releases().index(name) + 1 :]]
        self.title, self.oldest_opset = f"TensorRT {name}", self._listed.opsets[0]

    def newest_opset(self, domain: str) -> int | None:
        return None if domain else self._listed.opsets[-1]

    def fit(self, use: Use) -> Fit:
        severities = {finding.severity for finding in self._of_node(use)}
        return Fit.NONE if "error" in severities else Fit.POOR if severities else Fit.GOOD

    def judge(self, model: Model, signature: Signature) -> Support:
        main = Survey(model, signature).uses
        uses = list(every(main))
        findings = [*self._of_opset(model), *self._of_ports(signature)]
        findings += (finding for use in uses for finding in self._of_node(use))
        parsed = [use for use in uses if use.title in self._listed.ops]
        findings += self._of_narrowing(parsed)
        findings += untyped([use for use in parsed if any(v.dtype is None for v in _data(use))])
        return Support(self._listed.version, [*findings, *_of_shape_inputs(main, signature)])

    def _of_opset(self, model: Model) -> Iterator[Finding]:
        opsets, used = self._listed.opsets, model.opsets.get("")
        # The parser does not refuse another opset, but it may misread an op that has changed.
        if used is not None and used not in opsets:
            message = f"it uses opset {used}, and {self.title} lists {opsets[0]} to {opsets[-1]}"
            hint = f"run `dltypes convert` with `--target tensorrt@{self._listed.version}`"
            yield Finding("target-risk", message, hint)

    def _of_ports(self, signature: Signature) -> Iterator[Finding]:
        for role, ports in (("input", signature.inputs), ("output", signature.outputs)):
            for name, spec in ports.items():
                if spec.sequence or (spec.optional and role == "input"):
                    problem, hint = "is not a plain tensor", "export it as tensors"
                elif spec.dtype and spec.dtype not in self._listed.dtypes:
                    problem, hint = f"is {spec.dtype}", f"export it as {self._instead(spec.dtype)}"
                elif role == "input" and spec.rank is None:
                    problem, hint = "has no rank", "declare a shape for it"
                else:
                    continue
                message = f"{role} `{name}` {problem}, which {self.title} does not take"
                yield Finding("target-unsupported", message, hint, name)

    def _of_node(self, use: Use) -> Iterator[Finding]:
        listed = self._listed.ops.get(use.op)
        if listed is not None and use.stored.domain:
            # The parser goes by the op's name alone.
            message = f"{self.title} reads {use.title} as ONNX's own {use.op}"
            hint = "export it with standard ops, or compare results"
            yield use.finding("target-risk", message, hint)
        elif use.is_local_call and numbers_of(self._listed.version) < _READS_FUNCTIONS:
            message = f"{self.title} does not read a model's own functions, such as {use.title}"
            hint = f"run `dltypes convert` with `--target tensorrt@{self._listed.version}`"
            yield use.finding("target-unsupported", message, hint)
        elif use.is_local_call:
            if use.body is None:
                message = "its functions unfold to too many nodes"
                yield use.finding("target-unchecked", message, "build it with trtexec")
        elif listed is None and _is_plugin(use):
            message = f"{use.title} is for a TensorRT plugin, and those are not listed"
            yield use.finding("target-unchecked", message, "make sure that the plugin is loaded")
        elif listed is None:
            hint = "rewrite it with other ops, or write a plugin for it"
            if later := next((each for each in self._later if use.title in each.ops), None):
                hint = f"use TensorRT {later.version}, {hint}"
            message = f"{self.title} has no {use.title} at opset {use.opset}"
            yield use.finding("target-unsupported", message, hint)
        else:
            yield from self._of_types(use, listed)
            yield from self._of_restrictions(use)

    def _of_restrictions(self, use: Use) -> Iterator[Finding]:
        stated, at = self._listed.restrictions[use.op], f"at opset {use.opset}"
        refused = [rule for rule in (*stated, *UNLISTED.get(use.op, ())) if rule not in IGNORED]
        forms = broken_by(use, refused)
        if any(len(value.dims or ()) > _MAX_RANK for value in use.outputs if value):
            forms.append(f"more than {_MAX_RANK} dims")
        for form in forms:
            message = f"{self.title} has no {use.op} with {form} {at}"
            yield use.finding("target-unsupported", message, "export it without that")
        for form in broken_by(use, set(stated).intersection(IGNORED)):
            message = f"{self.title} ignores the {form} of {use.op}"
            yield use.finding("target-risk", message, "do not count on the same numbers")
        # The lists have grown more careful, and a parser seldom loses a form.
        for later in self._later:
            added = [rule for rule in later.restrictions.get(use.op, ()) if rule not in stated]
            for form in (form for form in broken_by(use, added) if form not in forms):
                forms.append(form)
                message = (
                    f"TensorRT {later.version} has no {use.op} with {form} {at}, "
                    f"and the list for {self._listed.version} does not say"
                )
                yield use.finding("target-risk", message, "export it without that, or build it")

    def _of_types(self, use: Use, listed: frozenset[DType]) -> Iterator[Finding]:
        """The first dtype that TensorRT lacks altogether, or for this op."""
        has, at = self._listed.dtypes, f"at opset {use.opset}"
        # A uint8 weight is the exception: the parser reads it for a DequantizeLinear.
        is_exempt = use.op == "DequantizeLinear" and use.is_constant
        if use.op == "QuantizeLinear" and any(v and v.dtype is _UINT8 for v in use.outputs):
            message = f"{self.title} has no QuantizeLinear to uint8 {at}"
            yield use.finding("target-unsupported", message, "quantize to int8, symmetrically")
            return
        for value in (value for value in (*use.inputs, *use.outputs) if value):
            if value.length is not None or (value.dtype and value.dtype not in has):
                instead = self._instead(value.dtype) if value.length is None else "plain tensors"
                message = f"{self.title} has no {use.op} on {type_name(value)} {at}"
                yield use.finding("target-unsupported", message, f"use {instead}")
                return
        for given in filter(None, (value.dtype for value in _data(use))):
            dtype = _IN_32_BITS[given] if given in self._listed.narrowed else given
            if dtype in listed or (is_exempt and dtype is _UINT8):
                continue
            hint = f"compute it in {self._instead(dtype, listed)}"
            if use.op == "DequantizeLinear":
                hint = "quantize to int8, symmetrically, and leave biases in float"
            # The parser hands a reduction to the builder, whatever its dtype is.
            is_open = use.op in MOVING_OPS or (use.op.startswith("Reduce") and dtype.bits == 32)
            if (is_open and dtype is not _UINT8) or is_exempt:
                message = f"{self.title} does not list {dtype} for {use.op} {at}"
                yield use.finding("target-risk", message, f"{hint}, or build it to see")
            else:
                message = f"{self.title} has no {use.op} on {dtype} {at}"
                yield use.finding("target-unsupported", message, hint)
            return

    def _instead(self, dtype: DType | None, choices: frozenset[DType] | None = None) -> str:
        usable = (choices or self._listed.dtypes) - {*self._listed.narrowed, _UINT8}
        ordinary = [d for d in DTYPES.values() if d in usable and (d.bits or 0) >= 16]
        kin = [d for d in ordinary if dtype and d.kind == dtype.kind]
        found = (dtype and nearest(dtype, kin)) or (kin[-1] if kin else _FLOAT32)
        return found.name if found in usable else " or ".join(sorted(d.name for d in usable))

    def _of_narrowing(self, uses: Sequence[Use]) -> Iterator[Finding]:
        for wide, narrow in _IN_32_BITS.items():
            # Exporters compute with sizes in 64 bits, and 32 hold those.
            found = [u for u in uses if any(v.dtype is wide and v.from_data for v in _data(u))]
            if found and wide in self._listed.narrowed:
                count = f" (at {len(found):,} nodes)" if len(found) > 1 else ""
                message = f"{self.title} computes {wide} in {narrow}{count}"
                yield found[0].finding("target-risk", message, f"export in {narrow}, and test that")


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
