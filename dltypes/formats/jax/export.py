"""A serialized `jax.export.Exported`. The slot numbers are those of JAX's serialization.fbs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path as FilePath

from dltypes.core.dtype_names import from_code, numbered
from dltypes.core.ports import MAX_NESTING, Path, Port, Ports, port_at
from dltypes.core.signature import Provenance, Signature, symbols_in
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.errors import FileError
from dltypes.formats.blob import Blob, damaged, open_blob, parse_json
from dltypes.formats.flatbuffer import Table
from dltypes.formats.jax import stablehlo
from dltypes.symbolic.constraint import Constraint, at_least, compare, conjuncts
from dltypes.symbolic.dim import Dim, symbol
from dltypes.symbolic.expression import parse_exported_dim
from dltypes.symbolic.solve import simplify

_CODES = numbered(
    """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64
    complex128 bfloat16 int4 uint4 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2
    float8_e5m2fnuz float0 float8_e4m3 float8_e3m4 float8_e8m0fnu float4_e2m1fn key_fry key_rbg
    key_unsafe_rbg"""
)

_FUNCTION_NAME, _IN_TREE, _IN_AVALS, _OUT_TREE, _OUT_AVALS, MODULE = 1, 2, 3, 4, 5, 13
_UNIQUE_AVALS, _IN_INDICES, _OUT_INDICES = 19, 22, 23
_TREE_KIND, _TREE_CHILDREN, _TREE_KEYS, _TREE_TYPE, _TREE_DATA = range(5)
_AVAL_SHAPE, _AVAL_DTYPE = 1, 2
_LEAF = 0

# JAX does not store the export's constraints, but the module asserts each one with this message.
_ASSERTION = re.compile(
    r"Input shapes do not match the symbolic shape constraint .*?"
    r"Expected '([^']*)' to be (greater or equal|equal) to 0"
)
_CONSTANTS_NOTE = (
    "the parameters are the distinct array constants in the module, "
    "except those of bool and of 32- and 64-bit integers"
)


def is_jax_export(blob: Blob) -> bool:
    try:
        return Table.root(blob).data(MODULE).peek(0, 4) == stablehlo.MAGIC
    except FileError:
        return False


def read(path: FilePath) -> list[Signature]:
    with open_blob(path) as blob:
        exported = Table.root(blob)
        title = exported.text(_FUNCTION_NAME)  # It ends the file, so reading it detects a cut.
        inputs = _leaves(exported, _IN_TREE, _IN_AVALS, _IN_INDICES)
        outputs = _leaves(exported, _OUT_TREE, _OUT_AVALS, _OUT_INDICES)
        return [signature_of(inputs, outputs, exported.data(MODULE), title)]


def read_dim(text: str) -> Dim | None:
    return parse_exported_dim(text.replace("^", "**"))


def signature_of(
    inputs: Iterable[tuple[Path, TensorSpec]],
    outputs: Iterable[tuple[Path, TensorSpec]],
    module_bytes: Blob,
    title: str = "",
) -> Signature:
    """The paths of the inputs start at `(args, kwargs)`."""
    module = stablehlo.Module(module_bytes)
    ports = Ports(_port(path[1:], spec, "input") for path, spec in inputs)
    if (names := _names_in(title)) and len(names) == len(ports):
        pairs = zip(names, ports.entries, strict=True)
        ports = Ports(Port((name,), port.spec, alias=port.name) for name, port in pairs)
    limits: list[Constraint] = [at_least(symbol(name), 1) for name in symbols_in(ports)]
    unread = []
    for found in filter(None, map(_ASSERTION.match, module.strings)):
        if (difference := read_dim(found[1])) is None:
            unread.append(found[0])
        else:
            limits.append(compare(difference, "==" if found[2] == "equal" else ">="))
    constants = Ports(Port((f"constant_{i}",), s, False) for i, s in enumerate(module.constants()))
    return Signature(
        ports,
        Ports(_port(path, spec, "output") for path, spec in outputs),
        constants,
        simplify(conjuncts(limits)),
        format="jax",
        notes=(_CONSTANTS_NOTE,) if constants else (),
        provenance=Provenance(derived=True, unread_limits=tuple(unread)),
    )


def title_for(inputs: Iterable[str]) -> str:
    """A name for the function that holds those of its inputs, which are passed by position."""
    return f"model({json.dumps(list(inputs))[1:-1]})"


def _names_in(title: str) -> list[str]:
    listed = re.fullmatch(r'model\((".*")\)', title)
    return list(map(str, parse_json(f"[{listed[1]}]", "its name"))) if listed else []


def _port(path: Path, spec: TensorSpec, stem: str) -> Port:
    # In `f({"x": x})` the argument has no name, but the key may well be another format's name.
    keyed = len(path) > 1 and isinstance(path[0], int) and isinstance(path[1], str)
    return port_at(path, spec, stem, ".".join(map(str, path[1:])) if keyed else None)


def _leaves(exported: Table, tree: int, avals: int, indices: int) -> list[tuple[Path, TensorSpec]]:
    unique = exported.tables(_UNIQUE_AVALS)
    tables = [unique[i] for i in exported.numbers(indices, "I")] or exported.tables(avals)
    root = exported.table(tree)
    if root is None:
        raise damaged("it has no inputs or outputs, so it is damaged or in another format")
    return list(zip(_paths(root, (), set()), map(_spec, tables), strict=True))


def _paths(node: Table, path: Path, seen: set[int]) -> Iterator[Path]:
    if len(path) > MAX_NESTING or node.position in seen:
        raise damaged(f"its arguments loop, or are nested more than {MAX_NESTING} levels deep")
    seen.add(node.position)
    if node.integer(_TREE_KIND, "b") == _LEAF:
        yield path
    keys = node.texts(_TREE_KEYS)
    if node.text(_TREE_TYPE) == "collections.OrderedDict":
        keys = list(map(str, parse_json(node.data(_TREE_DATA).read(), "a dict's keys")))
    for index, child in enumerate(node.tables(_TREE_CHILDREN)):
        yield from _paths(child, (*path, keys[index] if keys else index), seen)


def _spec(aval: Table) -> TensorSpec:
    dtype = from_code(aval.integer(_AVAL_DTYPE, "b"), _CODES, "JAX")
    return tensor_spec(dtype, map(read_dim, aval.texts(_AVAL_SHAPE)))
