"""TensorFlow SavedModels. The field numbers are those of meta_graph.proto and its imports."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from dltypes.core.dtype_names import TENSORFLOW_CODES, from_code
from dltypes.core.ports import UNKNOWN_PORTS, Port, Ports, in_natural_order
from dltypes.core.signature import Provenance, Signature
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.errors import DLTypesError
from dltypes.formats import reading
from dltypes.formats.blob import beside, damaged, open_blob
from dltypes.formats.header import refuse_placeholder
from dltypes.formats.protobuf import Message
from dltypes.formats.tensorflow.tensor_bundle import missing_variables

_META_GRAPHS = 2
_GRAPH_DEF, _SIGNATURES, _ASSETS, _OBJECT_GRAPH, _ASSET_NAME = 2, 5, 6, 7, 2
_SIGNATURE_INPUTS, _SIGNATURE_OUTPUTS, _SIGNATURE_DEFAULTS = 1, 2, 4
_INFO_DTYPE, _INFO_SHAPE, _INFO_SPARSE, _INFO_COMPOSITE = 2, 3, 4, 5
_SHAPE_DIM, _SHAPE_UNKNOWN_RANK, _DIM_SIZE = 2, 3, 1
_NODES, _OBJECT_CHILDREN, _OBJECT_VARIABLE, _CHILD_NODE, _CHILD_NAME = 1, 1, 7, 1, 2
_VARIABLE_DTYPE, _VARIABLE_SHAPE, _VARIABLE_NAME = 1, 2, 6
_NODE_NAME, _NODE_OP, _NODE_ATTRIBUTES, _ATTRIBUTE_TYPE, _ATTRIBUTE_SHAPE = 1, 2, 5, 6, 7

_INTERNAL_SIGNATURES = ("__saved_model_init_op", "__saved_model_train_op")
_VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")
_REFERENCE_OFFSET = 100
_OWN_FILES = (
    "saved_model.pb",
    "fingerprint.pb",
    "keras_metadata.pb",
    "debug/saved_model_debug_info.pb",
    "variables/variables.index",
    "variables/variables.data-?????-of-?????",
)


def read(folder: Path) -> list[Signature]:
    with open_blob(folder / "saved_model.pb") as blob:
        refuse_placeholder(blob.peek(0, 64))
        signatures: dict[str | None, Signature] = {}
        absent = cache(lambda: missing_variables(folder / "saved_model.pb"))
        for meta_graph in Message(blob).messages(_META_GRAPHS):
            for signature in _read_meta_graph(meta_graph, absent):
                signatures.setdefault(signature.name, signature)
    if not signatures:
        raise damaged("saved_model.pb has no graph, so it is cut short or in another format")
    return [s for name, s in signatures.items() if name is not None] or [signatures[None]]


def own_files(folder: Path) -> list[Path]:
    """Those that TensorFlow wrote. An asset is one only if the model names it."""
    files = [file for pattern in _OWN_FILES for file in folder.glob(pattern)]
    with suppress(DLTypesError), reading(folder), open_blob(folder / "saved_model.pb") as blob:
        for meta_graph in Message(blob).messages(_META_GRAPHS):
            names = (asset.text(_ASSET_NAME) for asset in meta_graph.messages(_ASSETS))
            files += [beside(folder / "assets", name) for name in names]
    return [file for file in files if not file.is_dir()]


def variable_ports(variables: Iterator[tuple[str, TensorSpec]]) -> Ports:
    """TensorFlow lets variables share a name, so repeats get a number."""
    ports: dict[str, Port] = {}
    for index, (name, spec) in enumerate(variables):
        name = f"{name}:{index}" if name in ports else name
        ports[name] = Port((name,), spec)
    return Ports(ports.values())


def _read_meta_graph(meta_graph: Message, absent: Callable[[], tuple[str, ...]]) -> list[Signature]:
    parameters = variable_ports(_variables(meta_graph))
    provenance = Provenance(missing_weights=absent() if parameters else ())

    def signature(name: str | None, inputs: Ports, outputs: Ports, *notes: str) -> Signature:
        return Signature(
            inputs,
            outputs,
            parameters,
            format="savedmodel",
            name=name,
            notes=notes,
            provenance=provenance,
        )

    found = []
    for name, definition in meta_graph.messages_by_key(_SIGNATURES).items():
        if name not in _INTERNAL_SIGNATURES:
            inputs = definition.messages_by_key(_SIGNATURE_INPUTS)
            outputs = definition.messages_by_key(_SIGNATURE_OUTPUTS)
            defaults = set(definition.messages_by_key(_SIGNATURE_DEFAULTS))
            notes = [
                f"`{key}` is sparse or ragged; its dense shape is shown"
                for key, info in (inputs | outputs).items()
                if info.has(_INFO_SPARSE) or info.has(_INFO_COMPOSITE)
            ]
            found.append(signature(name, _ports(inputs, defaults), _ports(outputs, set()), *notes))
    none = "it was saved with no signature; pass `signatures=` to tf.saved_model.save"
    return found or [signature(None, UNKNOWN_PORTS, UNKNOWN_PORTS, none)]


def _ports(infos: dict[str, Message], optional: set[str]) -> Ports:
    return in_natural_order(
        Port((key,), _spec(info.integer(_INFO_DTYPE), info.message(_INFO_SHAPE), key in optional))
        for key, info in infos.items()
    )


def _spec(code: int, shape: Message, optional: bool = False) -> TensorSpec:
    dtype = from_code(code % _REFERENCE_OFFSET, TENSORFLOW_CODES, "TensorFlow") if code else None
    sizes = [dim.integer(_DIM_SIZE) for dim in shape.messages(_SHAPE_DIM)]
    dims = [None if size < 0 else size for size in sizes]
    unranked = dtype is None or shape.integer(_SHAPE_UNKNOWN_RANK)
    return tensor_spec(dtype, None if unranked else dims, optional=optional)


def _variables(meta_graph: Message) -> Iterator[tuple[str, TensorSpec]]:
    objects = list(meta_graph.message(_OBJECT_GRAPH).messages(_NODES))
    of_the_model = _reachable_without_optimizer(objects)
    for index, node in enumerate(objects):
        if node.has(_OBJECT_VARIABLE) and index in of_the_model:
            variable = node.message(_OBJECT_VARIABLE)
            spec = _spec(variable.integer(_VARIABLE_DTYPE), variable.message(_VARIABLE_SHAPE))
            yield variable.text(_VARIABLE_NAME), spec
    if objects:
        return
    # TensorFlow 1 wrote no object graph.
    for node in meta_graph.message(_GRAPH_DEF).messages(_NODES):
        if node.text(_NODE_OP) in _VARIABLE_OPS:
            attributes = node.messages_by_key(_NODE_ATTRIBUTES)
            code = attributes["dtype"].integer(_ATTRIBUTE_TYPE)
            yield node.text(_NODE_NAME), _spec(code, attributes["shape"].message(_ATTRIBUTE_SHAPE))


def _reachable_without_optimizer(objects: list[Message]) -> set[int]:
    found, waiting = {0}, objects[:1]
    while waiting:
        for child in waiting.pop().messages(_OBJECT_CHILDREN):
            index = child.integer(_CHILD_NODE)
            if index not in found and child.text(_CHILD_NAME) != "optimizer":
                found.add(index)
                waiting.append(objects[index])
    return found
