"""Save and load an export with large constants, which JAX itself would copy many times."""

from __future__ import annotations

import mmap
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import export
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from dltypes.core.dtype_names import from_array_dtype
from dltypes.core.spec import TensorSpec, tensor_spec
from dltypes.formats.jax import splicing
from dltypes.protocols import Array

# Below this many bytes in all, the copies do not matter.
_LARGE_MODEL = 16 << 20
_LARGE_CONSTANT = 64 << 10
# MLIR hands these to NumPy, and they are the same in both of JAX's modes.
_HOISTED = ("f16", "f32", "i8", "ui8")


def save(
    exported_with: Callable[[Mapping[str, Any]], export.Exported],
    params: Mapping[str, Any],
    path: Path,
) -> None:
    """`exported_with` exports the model with those parameters as its constants."""
    is_large = sum(x.nbytes for x in params.values()) >= _LARGE_MODEL
    stand_ins, data = _splats(params) if is_large else ({}, {})
    exported = exported_with({**params, **stand_ins} if data else params)
    module = splicing.filled(exported.mlir_module_serialized, data) if data else None
    with path.open("wb") as file:
        if module is None:
            file.write((exported_with(params) if data else exported).serialize())
        else:
            outline = bytes(replace(exported, mlir_module_serialized=b"").serialize())
            file.writelines(splicing.with_module(outline, module))


def _splats(
    params: Mapping[str, Any],
) -> tuple[dict[str, Any], dict[tuple[TensorSpec, bytes], memoryview]]:
    """Each large weight's stand-in is full of a NaN with a payload of its own."""
    stand_ins, data, counts = {}, {}, Counter[TensorSpec]()
    for name, x in params.items():
        spec = tensor_spec(from_array_dtype(x.dtype), x.shape)
        counts[spec] += 1
        mark = np.array(-1 - counts[spec], f"i{x.itemsize}").view(x.dtype)
        if x.nbytes >= _LARGE_CONSTANT and mark != mark:
            with jax.enable_x64(True):
                stand_ins[name] = jax.device_put(np.full(x.shape, mark), jax.devices("cpu")[0])
            data[spec, mark.tobytes()] = np.asarray(x).reshape(-1).view(np.uint8).data
    return stand_ins, data


def load(path: Path, device: Any) -> tuple[export.Exported, list[jax.Array]]:
    """Read an export, and hoist a large one's constants to arguments that follow its inputs."""
    if path.stat().st_size < _LARGE_MODEL:
        return export.deserialize(bytearray(path.read_bytes())), []
    with path.open("rb") as file:
        exported = export.deserialize(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    with make_ir_context() as context, ir.Location.unknown():
        module = stablehlo.deserialize_portable_artifact(context, exported.mlir_module_serialized)
        exported = replace(exported, mlir_module_serialized=b"")
        arrays = [
            jax.device_put(_array(value), device, may_alias=False) for value in _hoist(module)
        ]
        jax.block_until_ready(arrays)  # They are copied from the context's memory.
        bytecode = stablehlo.serialize_portable_artifact(module, stablehlo.get_current_version())
    count, added = len(exported.in_avals), len(arrays)
    names = (field.name for field in fields(exported) if "sharding" in field.name)
    unsharded = {
        name: (None,) * (count + added) for name in names if name.lstrip("_").startswith("in_")
    }
    return replace(
        exported,
        mlir_module_serialized=bytecode,
        in_tree=jax.tree.structure(((0,) * (count + added), {})),
        in_avals=(*exported.in_avals, *(jax.core.ShapedArray(x.shape, x.dtype) for x in arrays)),
        module_kept_var_idx=(*exported.module_kept_var_idx, *range(count, count + added)),
        **unsharded,
    ), arrays


def _ops(op: Any) -> Iterator[Any]:
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield inner.operation
                yield from _ops(inner)


def _is_large(op: Any) -> bool:
    if op.name != "stablehlo.constant" or ir.DenseElementsAttr(op.attributes["value"]).is_splat:
        return False
    kind = op.result.type
    return str(kind.element_type) in _HOISTED and np.prod(kind.shape) * 4 >= _LARGE_CONSTANT


def _array(value: Any) -> Array:
    return np.asarray(ir.DenseElementsAttr(value))


def _hoist(module: Any) -> list[Any]:
    """Pass the large constants down from `main` to the functions that hold them."""
    functions = {f.attributes["sym_name"].value: f for f in module.body.operations}
    needs: dict[str, list[Any]] = {}

    def hoisted(name: str) -> list[Any]:
        if name in needs:
            return needs[name]
        function, arguments = functions[name], {}
        block = function.regions[0].blocks[0]

        def argument(value: Any) -> Any:
            if value not in arguments:
                arguments[value] = block.add_argument(value.type, ir.Location.unknown())
            return arguments[value]

        for op in list(_ops(function)):
            if op.name == "func.call" and (values := hoisted(op.attributes["callee"].value)):
                operands = [*op.operands, *map(argument, values)]
                types, callee = [x.type for x in op.results], {"callee": op.attributes["callee"]}
                new = ir.Operation.create(
                    op.name, types, operands, callee, ip=ir.InsertionPoint(op)
                )
                results = list(new.results)
            elif _is_large(op):
                results = [argument(op.attributes["value"])]
            else:
                continue
            for old, result in zip(op.results, results, strict=True):
                old.replace_all_uses_with(result)
            op.erase()
        kind = ir.FunctionType.get([x.type for x in block.arguments], function.type.results)
        function.attributes["function_type"] = ir.TypeAttr.get(kind)
        if "arg_attrs" in function.attributes:
            blank = [ir.DictAttr.get()] * len(arguments)
            function.attributes["arg_attrs"] = ir.ArrayAttr.get([*function.arg_attrs, *blank])
        needs[name] = list(arguments)
        return needs[name]

    return hoisted("main")
