"""For each op, where its result holds the rows of its operands. None if it may mix them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from dltypes.formats.onnx.graph import Node
from dltypes.symbolic.dim import Dim, Expr, product


class Rows(NamedTuple):
    """The index `i` along `axis` belongs to the row `i // inner % size`, and to no other."""

    axis: int
    inner: Dim = 1

    def moved(self, by: int) -> Rows:
        return Rows(self.axis + by, self.inner)


@dataclass(frozen=True)
class Step:
    """One node. The lists have an entry for each operand, and `result` is its first shape."""

    node: Node
    opset: int
    size: Expr
    shapes: Sequence[tuple[Dim, ...]]
    rows: Sequence[Rows | None]
    integers: Sequence[tuple[int, ...] | None]
    result: tuple[Dim, ...]
    is_causal: bool

    def get(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    @property
    def first(self) -> Rows | None:
        """Those of the first operand, if no other has any."""
        return None if any(self.rows[1:]) else self.rows[0]

    def given(self, name: str, place: int, default: Sequence[int]) -> Sequence[int] | None:
        """Integers that an opset has as an attribute, and a later one as an operand."""
        is_operand = place < len(self.node.inputs) and self.node.inputs[place]
        return self.integers[place] if is_operand else self.get(name, default)

    def apart_from(self, axes: Collection[int] | None) -> Rows | None:
        """Those of the first operand, if the op works only across these other axes."""
        if axes is None or (rows := self.first) is None:
            return None
        return None if rows.axis in {axis % len(self.shapes[0]) for axis in axes} else rows

    def along_time(self, axis: int) -> bool:
        """Whether positions lie along this axis of the first operand, and may see earlier ones."""
        shape, rows = self.shapes[0], self.rows[0]
        return self.is_causal and rows == Rows(axis % len(shape)) and shape[axis] == self.size


_Rule: TypeAlias = Callable[[Step], "Rows | list[Rows] | None"]
RULES: dict[str, _Rule] = {}


def _rule(ops: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(ops.split(), function))
        return function

    return register


@_rule(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Expand Floor Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Max
    Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"""
)
def _elementwise(step: Step) -> Rows | None:
    return _broadcast(step.shapes, step.rows, step.result)


def _broadcast(
    shapes: Sequence[tuple[Dim, ...]], rows: Sequence[Rows | None], result: tuple[Dim, ...]
) -> Rows | None:
    pairs = list(zip(shapes, rows, strict=True))
    found = {own.moved(len(result) - len(shape)) for shape, own in pairs if own}
    if len(found) != 1:
        return None
    back = (common := found.pop()).axis - len(result)
    fits = (
        shape[back] == (result[back] if own else 1) for shape, own in pairs if len(shape) >= -back
    )
    return common if all(fits) else None


@_rule("Reshape Flatten Squeeze Unsqueeze")
def _reshape(step: Step) -> Rows | None:
    """The flat index keeps its row, so the same number of elements must lie within one row."""
    (name,) = step.size.symbols
    axes = [
        axis
        for axis, dim in enumerate(step.result)
        if isinstance(dim, Expr) and name in dim.symbols
    ]
    if (rows := step.first) is None or len(axes) != 1:
        return None
    stride = product([rows.inner, *step.shapes[0][rows.axis + 1 :]])
    after, dim = product(step.result[axes[0] + 1 :]), step.result[axes[0]]
    if after == 0 or stride == 0 or (inner := stride // after) * after != stride:
        return None
    return Rows(axes[0], inner) if dim // (step.size * inner) * step.size * inner == dim else None


@_rule("Transpose")
def _transpose(step: Step) -> Rows | None:
    order = list(step.get("perm") or reversed(range(len(step.result))))
    return Rows(order.index(rows.axis), rows.inner) if (rows := step.first) else None


@_rule("Softmax LogSoftmax Hardmax")
def _softmax(step: Step) -> Rows | None:
    if step.opset >= 13:
        return step.apart_from([step.get("axis", -1)])
    return step.apart_from(range(step.get("axis", 1) % len(step.result), len(step.result)))


@_rule("LayerNormalization RMSNormalization")
def _layer_norm(step: Step) -> Rows | None:
    axes = range(step.get("axis", -1) % len(step.result), len(step.result))
    return step.apart_from(axes) if all(len(s) <= len(axes) for s in step.shapes[1:]) else None


@_rule("LpNormalization TopK")
def _across_the_last(step: Step) -> Rows | None:
    return step.apart_from([step.get("axis", -1)])


@_rule("Split")
def _split(step: Step) -> Rows | None:
    return step.apart_from([step.get("axis", 0)])


@_rule("CumSum")
def _cumulative(step: Step) -> Rows | None:
    axes = step.integers[1]
    looks_back = axes is not None and not step.get("reverse") and step.along_time(axes[0])
    return step.first if looks_back else step.apart_from(axes)


@_rule(
    """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare"""
)
def _reduce(step: Step) -> Rows | None:
    is_one = step.node.op.startswith("Arg")
    axes = [step.get("axis", 0)] if is_one else step.given("axes", 1, ())
    if not axes or (rows := step.apart_from(axes)) is None:
        return None
    before = {axis % len(step.shapes[0]) for axis in axes} & set(range(rows.axis))
    return rows if step.get("keepdims", 1) else rows.moved(-len(before))


@_rule("Slice")
def _slice(step: Step) -> Rows | None:
    starts = step.get("starts") or step.integers[1]
    return step.apart_from(step.given("axes", 3, range(len(starts or step.result))))


@_rule("Pad")
def _pad(step: Step) -> Rows | None:
    pads, rank = step.given("pads", 1, ()), len(step.result)
    if pads is None or any(step.node.inputs[3:]):
        return None
    return step.apart_from([place % rank for place, width in enumerate(pads) if width])


@_rule("Concat")
def _concat(step: Step) -> Rows | None:
    rows = step.rows[0]
    is_across = rows is not None and rows.axis == step.get("axis", 1) % len(step.result)
    return None if is_across or len(set(step.rows)) > 1 else rows


@_rule("Gather")
def _gather(step: Step) -> Rows | None:
    axis = step.get("axis", 0) % len(step.shapes[0])
    if (indices := step.rows[1]) is not None:
        return None if step.rows[0] else indices.moved(axis)
    rows = step.apart_from([axis])
    return rows.moved(len(step.shapes[1]) - 1) if rows and rows.axis > axis else rows


@_rule("MatMul MatMulInteger")
def _matmul(step: Step) -> Rows | None:
    (a, b), (left, right) = step.shapes[:2], step.rows[:2]
    if min(len(a), len(b)) < 2 or any(step.rows[2:]) or any(len(s) > 1 for s in step.shapes[2:]):
        return None
    if (left and left.axis == len(a) - 1) or (right and right.axis == len(b) - 2):
        return None
    return _broadcast([(*a[:-1], 1), (*b[:-2], 1, b[-1])], [left, right], step.result)


@_rule("MatMulNBits")
def _by_a_weight(step: Step) -> Rows | None:
    return step.apart_from([-1])


@_rule("Gemm")
def _gemm(step: Step) -> Rows | None:
    rows = step.rows[0]
    if rows is None or step.rows[1] or rows.axis != step.get("transA", 0):
        return None
    return _broadcast(
        [step.result, *step.shapes[2:]], [Rows(0, rows.inner), *step.rows[2:]], step.result
    )


@_rule("QuantizeLinear DequantizeLinear")
def _quantize(step: Step) -> Rows | None:
    scales = step.shapes[1]
    if len(scales) > 1:
        return None
    return step.apart_from([step.get("axis", 1)] if product(scales) != 1 else [])


@_rule(
    """AveragePool BatchNormalization Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool
    GlobalLpPool GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN MaxPool
    QLinearConv SpaceToDepth"""
)
def _within_a_sample(step: Step) -> Rows | None:
    # A pool's indices count the earlier samples, and a training BatchNormalization mixes them.
    if any(step.node.outputs[1:]) or step.get("training_mode"):
        return None
    if step.node.op == "Conv" and len(step.result) == 3 and step.along_time(2):
        reach = (step.shapes[1][2] - 1) * step.get("dilations", [1])[0]
        is_left_padded = tuple(step.get("pads", (0, 0))) == (reach, 0)
        is_plain = step.get("auto_pad", "NOTSET") == "NOTSET" and step.result[2] == step.size
        return step.first if is_left_padded and is_plain else None
    return step.apart_from(range(1, len(step.shapes[0])))


@_rule("Resize")
def _resize(step: Step) -> Rows | None:
    rows = step.apart_from(range(1, len(step.result)))
    crops = step.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    is_stretched = step.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    return rows if not crops and is_stretched and step.result[0] == step.shapes[0][0] else None


@_rule("GRU LSTM RNN")
def _recurrent(step: Step) -> list[Rows] | None:
    if step.get("layout") or (rows := step.rows[0]) is None:
        return None
    if step.along_time(0) and step.get("direction", "forward") == "forward":
        is_plain = step.first and not any(step.node.outputs[1:]) and not any(step.node.inputs[4:5])
        return [rows] if is_plain else None
    # The lengths have the rows along their first axis, and the states along their second.
    wanted = {0: rows, 4: rows.moved(-1), 5: rows, 6: rows}
    fits = (step.rows[place] == wanted.get(place) for place, x in enumerate(step.node.inputs) if x)
    return [rows.moved(1), rows, rows] if rows.axis == 1 and all(fits) else None
