"""Products, normalizations, reductions and the Fourier transform."""

from __future__ import annotations

import onnx_ir as ir

from dltypes.core.dtype import DTYPES
from dltypes_litert.to_onnx.builder import ints
from dltypes_litert.to_onnx.op import Op, rule, scheme_of
from dltypes_litert.to_onnx.weights import Unsupported

_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "REDUCE_ALL": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "SUM": "ReduceSum",
}
_LEAST_NORM = 1e-6


@rule("FULLY_CONNECTED")
def dense(op: Op) -> ir.Value | None:
    """Its input is cut into rows as long as those of its weights, whatever its shape."""
    if op["weights_format"]:
        raise Unsupported("its weights are shuffled")
    new, (units, width) = op.new, op.tensor(1).spec.shape or (None, None)
    shape, keeps = op.tensor().spec.shape or (), op["keep_num_dims"]
    is_quantized = bool(scheme_of(op.tensor())) and isinstance(units, int)
    if keeps and not is_quantized:
        return op.activated(op.biased(new("MatMul", op.x(), op.transposed(1, [1, 0])), 2))
    length = ints(width) if isinstance(width, int) else new.dim(op.x(1), 1)
    if keeps:
        new.require_equal(new.dim(op.x(), -1), length, "the last dim must fit the weights")
    is_matrix = len(shape) == 2 and width is not None and shape[1] == width
    rows = ints(-1, width) if isinstance(width, int) else new.joined(-1, length)
    x = op.x() if is_matrix else op.reshaped(0, rows)
    if not is_quantized:  # Runtimes fuse a MatMul with quantized weights, and a Gemm in QDQ form.
        return op.activated(op.biased(new("MatMul", x, op.transposed(1, [1, 0])), 2))
    result = op.activated(new("Gemm", x, op.transposed(1, [1, 0]), op.bias(2)))
    if is_matrix or not keeps:
        return result
    lead = new.dims(op.scope.stored(op.tensor()), 0, -1)
    op.hold(op.stored.outputs[0], result, new.joined(lead, op.tensor(1).sizes[0]))
    return None


@rule("BATCH_MATMUL")
def matmul(op: Op) -> ir.Value:
    def operand(index: int, is_adjoint: bool) -> ir.Value:
        rank = op.rank(index) if is_adjoint else 0
        return op.transposed(index, [*range(rank - 2), rank - 1, rank - 2] if rank else None)

    return op.new("MatMul", operand(0, op["adj_x"]), operand(1, op["adj_y"]))


@rule("SOFTMAX")
def softmax(op: Op) -> ir.Value:
    x = op.x() if op["beta"] == 1 else op.new("Mul", op.x(), op.number(op["beta"]))
    return op.new("Softmax", x, axis=-1)


@rule("LOG_SOFTMAX")
def log_softmax(op: Op) -> ir.Value:
    return op.new("LogSoftmax", op.x(), axis=-1)


@rule("L2_NORMALIZATION")
def normalize(op: Op) -> ir.Value:
    new, x = op.new, op.x()
    return new("Div", x, new("Max", new("ReduceL2", x, ints(-1)), _LEAST_NORM))


@rule("LOCAL_RESPONSE_NORMALIZATION")
def normalize_locally(op: Op) -> ir.Value:
    """ONNX divides alpha by the size."""
    op.channels_first()
    size, (alpha, beta, bias) = (
        2 * op["radius"] + 1,
        (float(op[n]) for n in ("alpha", "beta", "bias")),
    )
    return op.new("LRN", op.x(), size=size, alpha=alpha * size, beta=beta, bias=bias)


@rule(" ".join(_REDUCTIONS))
def reduce(op: Op) -> ir.Value:
    new, axes, rank = op.new, op.integers(1, "axes"), op.tensor().spec.rank
    axes = sorted({axis + rank if axis < 0 and rank else axis for axis in axes})
    if not axes or rank == 0:
        return op.x()
    # Without the axes of the picture, both layouts are the same.
    if op["keep_dims"] or {1, 2} <= set(axes):
        op.follow_layout(0)
    x, axes = op.x(), [op.axis(axis) for axis in axes]
    op.is_first &= op["keep_dims"]
    if op.dtype.kind != "bool":
        return new(_REDUCTIONS[op.op], x, ints(*axes), keepdims=int(op["keep_dims"]))
    # A count is right for an empty tensor too.
    is_all = _REDUCTIONS[op.op] == "ReduceMin"
    counted = new.cast(new("Not", x) if is_all else x, DTYPES["int64"])
    count = new("ReduceSum", counted, ints(*axes), keepdims=int(op["keep_dims"]))
    return new("Equal" if is_all else "Greater", count, 0)


@rule("CUMSUM")
def accumulate(op: Op) -> ir.Value:
    flags = {name: int(op[name]) for name in ("exclusive", "reverse")}
    return op.new("CumSum", op.x(), op.new.scalar(op.longs(1)), **flags)


@rule("RFFT2D")
def fourier(op: Op) -> ir.Value:
    """A transform of length 1 leaves its axis as it is, which is how a 1-D one is written."""
    new, (height, width), rank = op.new, op.integers(1, "length"), op.rank()
    new.use_opset(20)
    x = new("Unsqueeze", op.x(), ints(0, -1))
    x = new("DFT", x, width, rank, onesided=1)
    if height == 1:
        x = new("Slice", x, ints(0), ints(1), ints(rank - 1))
    else:
        x = new("DFT", x, height, rank - 1)
    return new("Squeeze", x, ints(0))
