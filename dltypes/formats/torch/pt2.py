"""Archives written by `torch.export.save`. The JSON follows torch/_export/serde/schema.py."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dltypes.core.dtype import DTYPES
from dltypes.core.dtype_names import from_code, numbered
from dltypes.core.ports import Port, Ports
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.errors import FileError
from dltypes.formats.archive import Archive, open_archive
from dltypes.formats.blob import parse_json
from dltypes.formats.torch.program import Leaf, Program, Tree, signature_of
from dltypes.symbolic.dim import Dim
from dltypes.symbolic.expression import parse_exported_dim

_SCHEMA_MAJOR = 8
_CODES = {
    **numbered(
        """uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128
        bool bfloat16""",
        start=1,
    ),
    **numbered(
        """uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
        uint32 uint64""",
        start=28,
    ),
}
_SCALARS = {"as_sym_int": "int64", "as_sym_float": "float64", "as_sym_bool": "bool"}
_WEIGHT_NAME_KEYS = {
    "parameter": "parameter_name",
    "buffer": "buffer_name",
    "tensor_constant": "tensor_constant_name",
}


def read(path: Path) -> list[Signature]:
    with open_archive(path) as archive:
        names = model_names(archive)
        return [
            signature_of(_program(archive, name), None if names == ["model"] else name)
            for name in names
        ]


def root_of(archive: Archive) -> str:
    return archive.names[0].partition("/")[0]


def model_names(archive: Archive) -> list[str]:
    prefix = f"{root_of(archive)}/models/"
    names = [
        n[len(prefix) : -5] for n in archive.names if n.startswith(prefix) and n[-5:] == ".json"
    ]
    if not names:
        raise FileError(
            "it holds no exported program; it may be an AOTInductor package",
            "save the program itself with torch.export.save",
        )
    return names


def payloads(archive: Archive, model: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The name, the archive member and the description of each weight and constant."""
    for kind in ("weights", "constants"):
        folder = f"{root_of(archive)}/data/{kind}"
        config = f"{folder}/{model}_{kind}_config.json"
        if config in archive:
            for name, payload in archive.json(config)["config"].items():
                yield name, f"{folder}/{payload['path_name']}", payload


def program_json(archive: Archive, model: str) -> Any:
    return archive.json(f"{root_of(archive)}/models/{model}.json")


def _program(archive: Archive, model: str) -> Program:
    program = program_json(archive, model)
    if (major := program["schema_version"]["major"]) != _SCHEMA_MAJOR:
        raise FileError(
            f"it has version {major} of torch's export schema, and dltypes reads {_SCHEMA_MAJOR}",
            "upgrade dltypes" if major > _SCHEMA_MAJOR else "export it again with a newer torch",
        )
    module = program["graph_module"]
    graph, call = module["graph"], module["module_call_graph"][0]["signature"]
    fields = module.get("treespec_namedtuple_fields") or {}
    inputs, weights = [], []
    for kind, entry in map(_only_item, module["signature"]["input_specs"]):
        if kind == "user_input":
            inputs.append(_leaf(entry["arg"], graph))
        elif kind == "constant_input":
            inputs.append(_leaf(entry["value"], graph))
        elif kind in _WEIGHT_NAME_KEYS:
            spec = _tensor(graph["tensor_values"][entry["arg"]["name"]])
            weights.append(Port((entry[_WEIGHT_NAME_KEYS[kind]],), spec))
    results = map(_only_item, module["signature"]["output_specs"])
    return Program(
        _tree(parse_json(call["in_spec"], "its input tree")[1], fields),
        _tree(parse_json(call["out_spec"], "its output tree")[1], fields),
        call.get("forward_arg_names") or (),
        inputs,
        [_output(entry["arg"], graph) for kind, entry in results if kind == "user_output"],
        {text: (r["min_val"], r["max_val"]) for text, r in program["range_constraints"].items()},
        program.get("guards_code") or (),
        list(_assertions(graph)),
        Ports(weights),
        _tied(archive, model),
    )


def _only_item(union: dict[str, Any]) -> tuple[str, Any]:
    (item,) = union.items()
    return item


def _tree(node: dict[str, Any], namedtuples: dict[str, Any]) -> Tree:
    if node["type"] is None:
        return Tree()
    context = node["context"]
    if isinstance(context, dict):
        context = context.get("dict_context")
    elif isinstance(context, str) and context in namedtuples:
        context = namedtuples[context]["field_names"]
    elif isinstance(context, str) and context.startswith("["):
        context = parse_json(context, "its argument tree")
    return Tree([_tree(child, namedtuples) for child in node["children_spec"]], context)


def _leaf(argument: dict[str, Any], graph: dict[str, Any]) -> Leaf:
    kind, value = _only_item(argument)
    if kind == "as_tensor":
        return Leaf(value["name"], _tensor(graph["tensor_values"][value["name"]]))
    if kind in _SCALARS:
        return Leaf(value.get("as_name"), tensor_spec(DTYPES[_SCALARS[kind]], ()))
    return Leaf(None, None, None if kind == "as_none" else value)


def _output(argument: dict[str, Any], graph: dict[str, Any]) -> Leaf:
    """A number that the program returns is an output too, even if it is constant."""
    scalar = _SCALARS.get(_only_item(argument)[0].replace("as_", "as_sym_"))
    return Leaf(None, tensor_spec(DTYPES[scalar], ())) if scalar else _leaf(argument, graph)


def _tensor(meta: dict[str, Any]) -> TensorSpec:
    return tensor_spec(from_code(meta["dtype"], _CODES, "torch.export"), map(_dim, meta["sizes"]))


def _dim(size: dict[str, Any]) -> Dim | None:
    kind, value = _only_item(size)
    return int(value) if kind == "as_int" else parse_exported_dim(value["expr_str"])


def _assertions(graph: dict[str, Any]) -> Iterator[str]:
    for node in graph["nodes"]:
        if node["target"] == "torch.ops.aten._assert_scalar.default":
            match node["inputs"][0]["arg"]:
                case {"as_sym_bool": {"as_name": name}}:
                    if condition := graph["sym_bool_values"][name].get("as_expr"):
                        yield condition["expr_str"]


def _tied(archive: Archive, model: str) -> frozenset[str]:
    first_user: dict[str, str] = {}
    tied = set()
    for name, member, payload in payloads(archive, model):
        archive.size(member)  # Refuses an archive that lacks the member.
        meta = payload.get("tensor_meta") or {}
        view = f"{member} {meta.get('storage_offset')} {meta.get('sizes')} {meta.get('strides')}"
        if first_user.setdefault(view, name) != name:
            tied.add(name)
    return frozenset(tied)
