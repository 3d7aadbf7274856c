"""The weights that MatMulNBits and GatherBlockQuantized can take, and the nodes for those."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dltypes.formats.onnx.schemas import CONTRIB
from dltypes.ir.builder import Builder
from dltypes.ir.dtypes import FLOAT32, dtype_of, set_dtype
from dltypes.ir.nodes import attribute, nodes_of, op_of, operand
from dltypes.precision.graph import readers
from dltypes.precision.integer_products import scaled
from dltypes.precision.weights import constants_of, is_weight, remove_unused_constants
from dltypes.protocols import Array
from dltypes.protocols.precision import Blocks

SMALLEST_BLOCK = 16
# MatMulNBits' accuracy levels: it rounds its input to int8, or it computes in float32.
INT8, FLOAT = 4, 1
_HALF_EPS = 2.0**-10


class Setting(NamedTuple):
    bits: int
    block: int
    method: str
    accuracy: int = INT8

    def __str__(self) -> str:
        inputs = "" if self.accuracy == INT8 else ", float32 inputs"
        return f"int{self.bits}, blocks of {self.block}, {self.method}{inputs}"


@dataclass(frozen=True, eq=False)
class Matrix:
    """`array` has a column for each output. A lookup takes one of its columns.

    `copies` has the initializers that hold it, each with whether it holds it transposed.
    """

    array: Array
    copies: Mapping[str, bool]
    products: tuple[ir.Node, ...]
    lookups: tuple[ir.Node, ...]

    @property
    def name(self) -> str:
        return next(iter(self.copies))

    @property
    def nodes(self) -> tuple[ir.Node, ...]:
        return (*self.products, *self.lookups)

    def takes(self, block: int) -> bool:
        """A product's last block may be partial, which wastes the rest of it."""
        rows = len(self.array)
        return rows % block == 0 or (not self.lookups and (block <= 32 or -rows % block * 8 < rows))

    def bits(self, setting: Setting) -> int:
        """With its float16 scales and its zero points."""
        rows, columns = self.array.shape
        return int(-(-rows // setting.block) * columns * (setting.bits * (setting.block + 1) + 16))


def matrices_of(model: ir.Model) -> list[Matrix]:
    """Tied weights are one matrix, also where an exporter has stored a transposed copy."""
    found: list[Matrix] = []
    for x, array in constants_of(model).items():
        if dtype_of(x) is not FLOAT32 or array.ndim != 2 or not is_weight(x):
            continue
        uses = list(_uses(x, False))
        if len(sides := {side for _, side in uses}) != 1 or None in sides:
            continue
        is_transposed = bool(sides.pop())
        lookups = tuple(node for node, _ in uses if op_of(node) == "Gather")
        products = tuple(node for node, _ in uses if node not in lookups)
        own = Matrix(
            array.T if is_transposed else array, {str(x.name): is_transposed}, products, lookups
        )
        if (
            len(own.array) < SMALLEST_BLOCK
            or not own.takes(SMALLEST_BLOCK)
            or not np.isfinite(array).all()
        ):
            continue
        twin = next((other for other in found if _are_tied(own, other)), None)
        if twin is not None:
            found.remove(twin)
            nodes = twin.products + products, twin.lookups + lookups
            own = Matrix(own.array, {**twin.copies, **own.copies}, *nodes)
        found.append(own)
    return found


def _uses(x: ir.Value, is_flipped: bool) -> Iterator[tuple[ir.Node, bool | None]]:
    """Each node with whether the stored rows are its outputs. None if it needs the floats."""
    for node in readers(x):
        op, places = op_of(node), [i for i, each in enumerate(node.inputs) if each is x]
        is_product = places == [1] and not operand(node).is_initializer()
        if op == "Transpose" and list(attribute(node, "perm", [1, 0])) == [1, 0] and not is_flipped:
            yield from _uses(node.outputs[0], True)
        elif op == "MatMul" and is_product:
            yield node, is_flipped
        elif op == "Gemm" and is_product and not attribute(node, "transA"):
            yield node, is_flipped != bool(attribute(node, "transB"))
        elif op == "Gather" and places == [0] and attribute(node, "axis", 0) in (0, -2):
            yield node, not is_flipped
        else:
            yield node, None


def _are_tied(a: Matrix, b: Matrix) -> bool:
    if a.array.shape != b.array.shape or not (a.lookups or b.lookups):
        return False
    return np.array_equal(a.array[:, 0], b.array[:, 0]) and np.array_equal(a.array, b.array)


def apply_blocks(model: ir.Model, chosen: Mapping[Matrix, tuple[Setting, Blocks]]) -> None:
    new, nodes = Builder(model.graph), {node.name: node for node in nodes_of(model.graph)}
    start = Builder(model.graph, new.taken)
    for matrix, (setting, blocks) in chosen.items():
        (rows, columns), name = matrix.array.shape, matrix.name
        codes = new.constant(_packed(blocks.codes, setting.bits), f"{name}_int{setting.bits}")
        zeros = new.constant(_packed(blocks.zeros, setting.bits), f"{name}_zero_points")
        scales = new.constant(_as_stored(blocks.scales), f"{name}_scales")
        # A runtime widens them once, as it loads the model.
        scales = scales if dtype_of(scales) is FLOAT32 else start.cast(scales, FLOAT32)
        shared = {"bits": setting.bits, "block_size": setting.block}
        for node in (nodes[each.name] for each in matrix.products):
            sizes = {"K": rows, "N": columns, "accuracy_level": setting.accuracy}
            result = _contrib(
                new, node, "MatMulNBits", operand(node), codes, scales, zeros, **shared, **sizes
            )
            result = scaled(new, result, attribute(node, "alpha", 1))
            if any(node.inputs[2:]):
                result = new(
                    "Add", result, scaled(new, operand(node, 2), attribute(node, "beta", 1))
                )
            new.replace(node.outputs[0], result)
        table = start("Flatten", codes) if matrix.lookups else codes
        for node in (nodes[each.name] for each in matrix.lookups):
            operands, axes = (table, operand(node, 1), scales, zeros), {"quantize_axis": 1}
            new.replace(
                node.outputs[0],
                _contrib(new, node, "GatherBlockQuantized", *operands, **shared, **axes),
            )
    start.insert_first(model.graph)
    for node in nodes.values():
        if op_of(node) == "Transpose" and node.graph is not None and not node.outputs[0].uses():
            node.graph.remove(node, safe=True)
    if chosen:
        model.opset_imports.setdefault(CONTRIB, 1)
    remove_unused_constants(model)


def _contrib(
    new: Builder, old: ir.Node, op: str, *operands: ir.Value, **attributes: int
) -> ir.Value:
    result = new(op, *operands, **attributes)
    new.pending[-1].domain, new.pending[-1].name = CONTRIB, old.name
    set_dtype(result, FLOAT32)
    return result


def _packed(codes: Array, bits: int) -> Array:
    """Along the last axis, the low nibble first."""
    if bits == 8:
        return np.ascontiguousarray(codes)
    even = np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, codes.shape[-1] % 2)])
    return np.ascontiguousarray(even[..., ::2] | even[..., 1::2] << 4)


def _as_stored(scales: Array) -> Array:
    """In float16, unless that changes a scale by more than its rounding does a typical one."""
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    allowed = _HALF_EPS * np.maximum(np.abs(scales), np.median(np.abs(scales)))
    return np.ascontiguousarray(halves if (np.abs(halves - scales) <= allowed).all() else scales)
