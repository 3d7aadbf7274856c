"""Whether an edge of a kernel can show in a model, going by what reads and what makes a value."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

import onnx_ir as ir

from dltypes.ir.nodes import known

_MOVING = frozenset(
    """Cast Concat DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND Identity Pad
    Reshape Slice SpaceToDepth Split Squeeze Tile Transpose Unsqueeze Where""".split()
)
# An absolute error stays one of the same order through these.
LINEAR = _MOVING | frozenset(
    """Add AveragePool BatchNormalization GlobalAveragePool GlobalMaxPool MaxPool Mul Neg
    ReduceMean Resize Sub""".split()
)
SUMMING = frozenset("Conv ConvTranspose Einsum GRU Gemm LSTM MatMul RNN Shape".split())
_KEEPING_A_SIGN = _MOVING | {"Div", "Mul", "Neg", "Sqrt"}
_ON_SIZES = _MOVING | {"Add", "Div", "Max", "Min", "Mod", "Mul", "Range", "Sub"}
_SMALL = 1 << 16
_FROM_ZERO_UP = frozenset("Abs Exp Relu Sigmoid Softplus Sqrt".split())


def is_only_summed(value: ir.Value) -> bool:
    """Tell whether only sums read it, as for an activation. An error of 1e-7 then rounds away."""
    return all(reader in SUMMING for reader in _readers(value, LINEAR))


def sign_of_zero_shows(value: ir.Value) -> bool:
    """Tell whether a zero's sign can reach an output, or become that of an infinity."""
    readers = _readers(value, _KEEPING_A_SIGN)
    return any(reader in (None, "divisor", "Pow", "Reciprocal") for reader in readers)


def _readers(value: ir.Value, passing: Collection[str]) -> Iterator[str | None]:
    """Yield the ops that read it, looking through those in `passing`. None stands for an output."""
    pending, visited = [value], set[ir.Node]()
    while pending:
        if (value := pending.pop()).is_graph_output():
            yield None
        for node, index in value.uses():
            if node.op_type == "Div" and index == 1:
                yield "divisor"
            elif node.op_type not in passing:
                yield node.op_type
            elif node not in visited:
                visited.add(node)
                pending += node.outputs


def is_small(value: ir.Value, dtype_of: Callable[[ir.Value], ir.DataType | None]) -> bool:
    """Tell whether whole numbers come only from sizes, bools and small constants."""
    pending, visited = [value], set[ir.Value]()
    while pending:
        node = (value := pending.pop()).producer()
        if value in visited or dtype_of(value) == ir.DataType.BOOL:
            continue
        visited.add(value)
        if (values := known(value)) is not None:
            if ((values > _SMALL) | (values < -_SMALL)).any():
                return False
        elif node is None or node.op_type not in (*_ON_SIZES, "Shape", "Size"):
            return False
        elif node.op_type in _ON_SIZES:
            pending += filter(None, node.inputs[:1] if node.op_type == "Slice" else node.inputs)
    return True


def is_never_negative(value: ir.Value) -> bool:
    node = value.producer()
    while node and node.op_type in ("Identity", "MaxPool", "Reshape", "Transpose", "Unsqueeze"):
        node = node.inputs[0].producer() if node.inputs[0] else None
    return node is not None and node.op_type in _FROM_ZERO_UP
