"""A serialized StableHLO module as plain Python values. Only this file touches MLIR."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import stablehlo

from dltypes.errors import RunError, failing_as

_DTYPES: dict[str, np.dtype[Any]] = {
    "i1": np.dtype(bool),
    "index": np.dtype(np.int64),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "complex<f32>": np.dtype(np.complex64),
    "complex<f64>": np.dtype(np.complex128),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
# The fields of these attributes become attributes of the op.
_RECORDS = {
    "DotDimensionNumbers": """lhs_batching_dimensions rhs_batching_dimensions
        lhs_contracting_dimensions rhs_contracting_dimensions""",
    "GatherDimensionNumbers": """offset_dims collapsed_slice_dims operand_batching_dims
        start_indices_batching_dims start_index_map index_vector_dim""",
    "ScatterDimensionNumbers": """update_window_dims inserted_window_dims input_batching_dims
        scatter_indices_batching_dims scattered_dims_to_operand_dims index_vector_dim""",
    "ConvDimensionNumbers": """input_batch_dimension input_feature_dimension
        input_spatial_dimensions kernel_input_feature_dimension kernel_output_feature_dimension
        kernel_spatial_dimensions output_batch_dimension output_feature_dimension
        output_spatial_dimensions""",
}
_FILE_AND_LINE = re.compile(r'"([^"]+)":(\d+):\d+')


class Type(NamedTuple):
    """`dtype` is None where `element` is one that is not translated."""

    element: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | None, ...]

    def admits(self, dtype: np.dtype[Any], shape: Sequence[object]) -> bool:
        """A symbolic dim may have any size."""
        pairs = zip(shape, self.shape, strict=False)
        differs = any(isinstance(own, int) and size not in (None, own) for own, size in pairs)
        return not differs and len(shape) == len(self.shape) and dtype == self.dtype


@dataclass(frozen=True)
class Op:
    """Values are numbers, unique in the module. A custom call's name is `@` and its target."""

    name: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    types: tuple[Type, ...]
    attributes: Mapping[str, Any]
    regions: tuple[Region, ...]
    location: Any

    @property
    def label(self) -> str:
        """JAX's name stack, such as `jit(f)/Dense_0/dot_general`."""
        # In older releases every location has the attribute, and reading it may crash.
        has_name = getattr(self.location, "is_a_name", lambda: True)()
        return str(getattr(self.location, "name_str", "")) if has_name else ""

    @property
    def source(self) -> str | None:
        """Return the innermost line of the user's own code, or else of a library's."""
        lines = [":".join(found) for found in _FILE_AND_LINE.findall(str(self.location))]
        return min(lines, key=lambda line: "site-packages" in line, default=None)


@dataclass(frozen=True)
class Region:
    arguments: tuple[int, ...]
    types: tuple[Type, ...]
    ops: tuple[Op, ...]
    results: tuple[int, ...]


class Module:
    def __init__(self, serialized: bytes) -> None:
        hint = "if a newer JAX wrote it, upgrade jax and jaxlib"
        with (
            failing_as(RunError, "the StableHLO module cannot be read", hint),
            make_ir_context() as context,
        ):
            self._module = stablehlo.deserialize_portable_artifact(context, bytes(serialized))
        self._numbers: dict[Any, int] = {}
        self._read: dict[str, Region] = {}
        self._functions = {
            op.attributes["sym_name"].value: op
            for op in self._module.body.operations
            if op.operation.name == "func.func"
        }

    def function(self, name: str) -> Region:
        if name not in self._functions:
            raise RunError(f"the StableHLO module has no function `{name}`", "export it again")
        if name not in self._read:
            self._read[name] = self._region(self._functions[name].regions[0])
        return self._read[name]

    def _region(self, region: Any) -> Region:
        block = region.blocks[0]
        *ops, end = (op.operation for op in block.operations)
        return Region(
            self._values(block.arguments),
            tuple(_type(str(value.type)) for value in block.arguments),
            tuple(map(self._op, ops)),
            self._values(end.operands),
        )

    def _op(self, op: Any) -> Op:
        attributes: dict[str, Any] = {}
        types = tuple(_type(str(value.type)) for value in op.results)
        if op.name == "stablehlo.constant" and types[0].element.startswith("complex"):
            # The bindings have no class for this attribute.
            attributes["value"] = _array(op.get_asm(use_local_scope=True), types[0])
        for key, attribute in () if attributes else _named(op.attributes):
            if key.endswith("dimension_numbers"):
                attributes |= _fields(attribute)
            else:
                attributes[key] = _attribute(attribute)
        name = op.name.removeprefix("stablehlo.")
        return Op(
            f"@{attributes['call_target_name']}" if name == "custom_call" else name,
            self._values(op.operands),
            self._values(op.results),
            types,
            attributes,
            tuple(self._region(region) for region in op.regions if len(region.blocks)),
            op.location,
        )

    def _values(self, values: Any) -> tuple[int, ...]:
        return tuple(self._numbers.setdefault(value, len(self._numbers)) for value in values)


@cache
def _type(text: str) -> Type:
    found = re.fullmatch(r"tensor<((?:(?:\d+|\?)x)*)(.+)>", text)
    if found is None:
        return Type(text, None, ())
    shape = tuple(None if dim == "?" else int(dim) for dim in found[1].split("x")[:-1])
    return Type(found[2], _DTYPES.get(found[2]), shape)


def _named(attributes: Any) -> list[tuple[str, Any]]:
    """By index, since what iterating yields depends on the release."""
    return [(attributes[i].name, attributes[i].attr) for i in range(len(attributes))]


def _fields(attribute: Any) -> dict[str, Any]:
    for name, fields in _RECORDS.items():
        if (kind := getattr(stablehlo, name)).isinstance(attribute):
            return {field: getattr(kind(attribute), field) for field in fields.split()}
    return {}


def _attribute(attribute: Any) -> Any:
    if isinstance(attribute, mlir.DenseElementsAttr):
        return _array(attribute, _type(str(attribute.type)))
    if isinstance(attribute, mlir.DenseI64ArrayAttr | mlir.DenseBoolArrayAttr):
        return list(attribute)
    if isinstance(attribute, mlir.ArrayAttr):
        return [_attribute(item) for item in attribute]
    if isinstance(attribute, mlir.DictAttr):
        return {name: _attribute(each) for name, each in _named(attribute)}
    if isinstance(attribute, mlir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    for kind in (
        stablehlo.ComparisonDirectionAttr,
        stablehlo.ComparisonTypeAttr,
        stablehlo.FftTypeAttr,
    ):
        if kind.isinstance(attribute):
            return kind(attribute).value
    return getattr(attribute, "value", None)


def _array(attribute: Any, declared: Type) -> Any:
    """Return a view of MLIR's memory where it offers one. A splat has strides of 0."""
    _, dtype, dims = declared
    shape = tuple(dim or 0 for dim in dims)
    if dtype is None:
        return None
    if 0 in shape:
        return np.zeros(shape, dtype)
    if dtype.name == "bfloat16" or dtype.kind == "c":
        flat = _from_text(str(attribute), dtype)
    elif attribute.is_splat:
        flat = np.array([attribute.get_splat_value().value]).astype(dtype)
    elif dtype.name == "bool":
        flat = np.array([attribute[i] for i in range(len(attribute))], bool)
    else:
        flat = np.asarray(memoryview(attribute)).view(dtype)
    return np.broadcast_to(flat.reshape(()), shape) if flat.size == 1 else flat.reshape(shape)


def _from_text(text: str, dtype: np.dtype[Any]) -> Any:
    """The bindings give some types only as text: all the bytes in hex, or each number by itself."""
    body = text.partition("dense<")[2].partition(">")[0]
    if body.startswith('"'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), dtype)
    part = np.finfo(dtype).dtype if dtype.kind == "c" else dtype

    def raw(word: str) -> bytes:
        if word.startswith("0x"):
            return int(word, 16).to_bytes(part.itemsize, "little")
        return np.array(float(word), part).tobytes()

    return np.frombuffer(b"".join(map(raw, re.findall(r"[^][(), ]+", body))), dtype)
