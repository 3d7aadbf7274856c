"""Triton Inference Server's `config.pbtxt`, read as a contract and written from a signature."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from dltypes.core.clauses import INDEPENDENT, Clause
from dltypes.core.dtype import DTYPES
from dltypes.core.ports import UNKNOWN_PORTS, Port, Ports
from dltypes.core.signature import Provenance, Signature, input_domain, name_anonymous_dims
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.errors import FileError, UsageError, excerpt
from dltypes.formats.document import read_text
from dltypes.symbolic.constraint import at_most, bounds
from dltypes.symbolic.dim import symbol
from dltypes.system import packages

BATCH = "batch"
# In the order of their numbers in Triton's `DataType`, from 1.
_TYPES = {
    name: f"TYPE_{name.upper().replace('BFLOAT', 'BF').replace('FLOAT', 'FP')}"
    for name in """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64
        string bfloat16""".split()
}
_BACKENDS = {"onnx": "onnxruntime", "savedmodel": "tensorflow"}
_DEFAULT_BATCH = 8
_GAP = r"(?:\s|#.*)*+"
# A string or a comment; the start of a list, with its field's name; or a bracket or a comma.
_TOKEN = re.compile(
    rf"""(?:"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|#.*)"""
    rf"|\b(?P<field>\w++)(?P<gap>\s*+:?\s*+)\[(?P<messages>(?={_GAP}[{{<\]]))?"
    r"|(?P<mark>[][{}<>,])"
)
# The fields of model_config.proto that say what a model is fed. The parser skips all others.
_MESSAGES = {
    "Reshape": "shape:int64*",
    "Tensor": "name:string data_type:DataType dims:int64* reshape:Reshape is_shape_tensor:bool "
    "allow_ragged_batch:bool optional:bool",
    "Control": "int32_false_true:int64* fp32_false_true:float* bool_false_true:bool* "
    "data_type:DataType",
    "ControlInput": "name:string control:Control*",
    "State": "input_name:string output_name:string data_type:DataType dims:int64*",
    "SequenceBatching": "control_input:ControlInput* state:State*",
    "BatchInput": "target_name:string* data_type:DataType",
    "Config": "max_batch_size:int64 input:Tensor* output:Tensor* batch_input:BatchInput* "
    "sequence_batching:SequenceBatching",
}


@cache
def _config_class() -> Any:
    packages.require(["google.protobuf"], "reading or writing a config.pbtxt")
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="triton.proto", syntax="proto2")
    types = file.enum_type.add(name="DataType")
    for number, name in enumerate(["TYPE_INVALID", *_TYPES.values()]):
        types.value.add(name=name, number=number)
    for title, fields in _MESSAGES.items():
        message = file.message_type.add(name=title)
        for number, text in enumerate(fields.split(), 1):
            name, kind = text.rstrip("*").split(":")
            label = kinds.LABEL_REPEATED if text.endswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            if kind.islower():
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            else:
                field.type_name = f".{kind}"
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Config"))


def _without_lists_of_messages(text: str) -> str:
    """Write `a [{}, {}]` as `a {} a {}`. Older parsers cannot skip the first, and newer ones only
    after a colon."""
    fields: list[str] = [""]  # For each open bracket, the name of the list that is being undone.

    def rewritten(found: re.Match[str]) -> str:
        field, mark, inside = found["field"], found["mark"], fields[-1]
        if field:
            is_undone = found["messages"] is not None
            fields.append(field if is_undone else "")
            return found["gap"].replace(":", "") if is_undone else found[0]
        if mark in ("[", "{", "<"):
            fields.append("")
            return f"{inside} {mark}" if inside else mark
        if mark in ("]", "}", ">") and len(fields) > 1:
            fields.pop()
        return " " if inside and mark in (",", "]") else found[0]

    text = _TOKEN.sub(rewritten, text)
    if unclosed := next(filter(None, fields), None):
        message = f"it is not a valid Triton config: the list `{excerpt(unclosed)}` has no end"
        raise FileError(message, "close each of its brackets")
    return text


def read_config(path: Path) -> Signature:
    """What the model is fed: with the batch dim that Triton adds, and after any `reshape`."""
    config = _config_class()()
    from google.protobuf import text_format

    text = _without_lists_of_messages(read_text(path, "config"))
    try:
        text_format.Parse(text, config, allow_unknown_field=True)
    except text_format.ParseError as error:
        message = f"it is not a valid Triton config: {excerpt(str(error), 200)}"
        raise FileError(message, "correct that line") from None
    if not (config.input or config.output):
        message = "it lists no `input` and no `output`, so it promises nothing"
        raise FileError(message, "`dltypes inspect MODEL --triton` writes them")
    lead = (symbol(BATCH),) if config.max_batch_size > 0 else ()
    inputs = [_port(tensor, lead) for tensor in config.input]
    outputs = [_port(tensor, lead) for tensor in config.output]
    for each in config.batch_input:
        inputs += (
            Port((name,), _spec(name, each.data_type, [-1], ())) for name in each.target_name
        )
    for each in config.sequence_batching.control_input:
        inputs += (
            Port((each.name,), _spec(each.name, _control_type(c), [1], lead)) for c in each.control
        )
    for state in config.sequence_batching.state:
        spec = _spec(state.input_name, state.data_type, state.dims, lead)
        inputs.append(Port((state.input_name,), spec))
        if all(port.name != state.output_name for port in outputs):
            outputs.append(Port((state.output_name,), spec))
    is_batched = any(BATCH in port.spec.symbols for port in inputs)
    return Signature(
        Ports(inputs) if config.input else UNKNOWN_PORTS,
        Ports(outputs) if outputs else UNKNOWN_PORTS,
        constraints=(at_most(symbol(BATCH), config.max_batch_size),) if is_batched else (),
        format="contract",
        provenance=Provenance(cannot_relate_dims=True),
        # Triton joins the rows of several requests.
        behaviour=(Clause(INDEPENDENT, BATCH),) if is_batched else (),
    )


def _port(tensor: Any, lead: tuple[Any, ...]) -> Port:
    if not tensor.name:
        raise FileError("an `input` or an `output` has no `name`", "give it the model's own")
    if not tensor.dims and not tensor.HasField("reshape"):
        raise FileError(f"`{tensor.name}` has no `dims`", "for a scalar, add `reshape { }` to [1]")
    dims = tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
    if tensor.allow_ragged_batch and lead:  # The requests are joined end to end.
        dims, lead = [-1], ()
    elif tensor.is_shape_tensor and lead:  # The batch size is one more of its values.
        dims, lead = [size + 1 for size in dims], ()
    spec = _spec(tensor.name, tensor.data_type, dims, lead)
    return Port((tensor.name,), replace(spec, optional=tensor.optional))


def _spec(name: str, code: int, dims: Any, lead: tuple[Any, ...]) -> TensorSpec:
    if not code:
        raise FileError(f"`{name}` has no `data_type`", "write one, such as TYPE_FP32")
    if any(size < -1 for size in dims):
        raise FileError(f"`{name}` has a dim below -1", "write -1 for a dynamic axis")
    shape = (*lead, *(None if size == -1 else size for size in dims))
    return tensor_spec(DTYPES[[*_TYPES][code - 1]], shape)


def _control_type(control: Any) -> int:
    lists = {"int32": control.int32_false_true, "float32": control.fp32_false_true}
    name = next((name for name, values in lists.items() if values), "bool")
    return int(control.data_type) or [*_TYPES].index(name) + 1


def config_text(model: Signature) -> str:
    """With batching if every tensor starts with one dim that nothing else depends on."""
    model = name_anonymous_dims(model)
    if not (model.inputs.known and model.outputs.known):
        raise UsageError("it stores no inputs and outputs", "name a model that has a graph")
    for name, spec in (*model.inputs.items(), *model.outputs.items()):
        if str(spec.dtype) not in _TYPES or spec.rank is None or spec.sequence:
            raise UsageError(f"Triton has no type for `{name}`, which is {spec}", "change it")
    most = _max_batch_size(model)
    lines = [f'backend: "{_BACKENDS[model.format]}"'] if model.format in _BACKENDS else []
    lines.append(f"max_batch_size: {most}")
    config = _config_class()()
    from google.protobuf import text_format

    for role, ports in (("input", model.inputs), ("output", model.outputs)):
        for name, spec in ports.items():
            dims = [dim if isinstance(dim, int) else -1 for dim in (spec.shape or ())[bool(most) :]]
            tensor = getattr(config, role).add(name=name)
            fields = [text_format.MessageToString(tensor).strip()]
            fields += [f"data_type: {_TYPES[str(spec.dtype)]}", f"dims: {dims or [1]}"]
            fields += [] if dims else ["reshape: { shape: [] }"]
            fields += ["optional: true"] if spec.optional and role == "input" else []
            lines += [f"{role} {{", *(f"  {field}" for field in fields), "}"]
    return "\n".join(lines)


def _max_batch_size(model: Signature) -> int:
    shapes = [spec.shape or (0,) for spec in (*model.inputs.values(), *model.outputs.values())]
    name = getattr(shapes[0][0], "symbol", None)
    if name is None or any(shape[0] != shapes[0][0] for shape in shapes):
        return 0
    others = (dim for shape in shapes for dim in shape[1:])
    if any(name in getattr(dim, "symbols", ()) for dim in others):
        return 0
    own = [limit for limit in input_domain(model) if name in limit.symbols]
    most = bounds(own).get(name, (1, None))[1] or _DEFAULT_BATCH
    fits = all(
        limit.symbols == {name} and limit.holds({name: size})
        for limit in own
        for size in (1, 2, 3, most)
        if size <= most
    )
    return most if fits else 0
