"""Products of matrices, normalisation and recurrent layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from dltypes.casting.rules import FLOAT32
from dltypes.inference.node import Node, Result, rule
from dltypes.inference.rules.shaping import require_lengths
from dltypes.inference.values import Shape, Value, replaced, same_shape, size_of
from dltypes.symbolic.constraint import FALSE, Constraint, any_of, at_least, equal
from dltypes.symbolic.dim import Dim

_GATES = {"RNN": 1, "GRU": 3}


def product_shape(node: Node, a: Shape, b: Shape) -> Shape:
    node.expect(a and b, "it cannot multiply a scalar")
    node.match(a[-1], b[-2:][0], "the inner dims must match")
    lead = node.broadcast(a[:-2], b[:-2])
    return (*lead, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


@rule("MatMul")
def matmul(node: Node, a: Value, b: Value) -> Result:
    return product_shape(node, a.shape, b.shape)


def is_single(x: Value) -> Constraint:
    return equal(size_of(x.shape), 1) if x.rank < 2 else FALSE


def is_per_column(setting: Value, b: Value) -> Constraint:
    """Whether a scale or a zero point is one number, or has one for each column of each matrix."""
    if setting.rank == 1 and b.rank == 2:
        return any_of([is_single(setting), equal(setting.shape[0], b.shape[1])])
    if setting.rank < 2:
        return is_single(setting)
    return same_shape(setting.shape, replaced(b.shape, b.rank - 2, 1))


def _check_quantized(
    node: Node, b: Value, whole: Sequence[Value | None], *own: Value | None
) -> None:
    for setting in filter(None, whole):
        what = "take a scale or a zero point for each row of a product"
        node.runtime_requires(is_single(setting), what, "quantize that input per tensor")
    for setting in filter(None, own):
        node.require(is_per_column(setting, b), "each column needs a scale and a zero point")


@rule("MatMulInteger")
def integer_matmul(node: Node, a: Value, b: Value, *zero_points: Value | None) -> Result:
    _check_quantized(node, b, zero_points[:1], *zero_points[1:])
    return product_shape(node, a.shape, b.shape)


@rule("QLinearMatMul")
def quantized_matmul(node: Node, *inputs: Value) -> Result:
    _check_quantized(node, inputs[3], (*inputs[1:3], *inputs[6:]), *inputs[4:6])
    return product_shape(node, inputs[0].shape, inputs[3].shape)


@rule("Gemm")
def gemm(node: Node, a: Value, b: Value, bias: Value | None = None) -> Value:
    # From opset 29, the first input may be a vector or a stack of matrices.
    left = a.shape if node.opset >= 29 else node.ranked(a, 2)
    left = (*left[:-2], *left[-2:][::-1]) if node.get("transA") else left
    right = node.ranked(b, 2)[:: -1 if node.get("transB") else 1]
    shape = product_shape(node, left, right)
    if bias:
        node.broadcast_to(bias.shape, shape, "the bias")
    return Value(a.dtype, shape)


@rule("Einsum")
def einsum(node: Node, *inputs: Value) -> Result:
    terms, arrow, result = node["equation"].replace(" ", "").replace("...", ".").partition("->")
    node.expect(terms.count(",") + 1 == len(inputs), "it needs a term for each input")
    sizes: dict[str, Shape] = {}
    for term, x in zip(terms.split(","), inputs, strict=True):
        spare = x.rank - len(term.replace(".", ""))
        node.expect(
            spare == 0 or (spare > 0 and "." in term), f"`{term}` does not fit rank {x.rank}"
        )
        own: dict[str, Shape] = {}
        rest = x.shape
        for letter in term:
            count = spare if letter == "." else 1
            dims, rest = rest[:count], rest[count:]
            own[letter] = node.match_shapes(
                own.get(letter, dims), dims, "a diagonal must be square"
            )
        sizes |= {letter: node.broadcast(sizes.get(letter, d), d) for letter, d in own.items()}
    if not arrow:
        once = sorted(letter for letter, n in Counter(terms).items() if n == 1 and letter.isalpha())
        result = "." + "".join(once)
    return tuple(
        dim for letter in result for dim in (sizes[letter] if letter != "." else sizes.get(".", ()))
    )


def _per_channel(node: Node, x: Value, *parameters: Value) -> Dim:
    channels = x.shape[1] if x.rank > 1 else 1
    for parameter in parameters:
        (channels,) = node.match_shapes(parameter.shape, [channels], "each channel needs its own")
    return channels


@rule("BatchNormalization")
def batch_norm(node: Node, x: Value, *parameters: Value) -> list[Result]:
    mode = node.get("training_mode", 0)
    node.presume(equal(mode, int(bool(mode))), "`training_mode` must be 0 or 1")
    if node.opset >= 14 and node.output_count != (3 if mode else 1):
        node.invalid("it has three outputs in training mode, and otherwise one")
    if not node.get("spatial", 1):
        return [x.shape, *[x.shape[1:]] * 4]
    return [x.shape, *[(_per_channel(node, x, *parameters),)] * 4]


@rule("InstanceNormalization")
def instance_norm(node: Node, x: Value, scale: Value, bias: Value) -> Result:
    node.expect(x.rank >= 3, "it needs a batch, channels and at least one more axis")
    _per_channel(node, x, scale, bias)
    return x.shape


@rule("GroupNormalization")
def group_norm(node: Node, x: Value, scale: Value, bias: Value) -> Result:
    node.expect(x.rank >= 2, "it needs a batch and channels")
    channels, groups = x.shape[1], node["num_groups"]
    node.require(equal(channels % groups, 0), "the channels must divide into groups")
    node.presume(at_least(size_of(x.shape[1:]), 1), "there must be something to normalise")
    count = channels if node.opset >= 21 else groups
    for parameter in (scale, bias):
        node.broadcast_to((size_of(parameter.shape),), (count,), "its scale and bias")
    return x.shape


@rule("LRN")
def local_response_norm(node: Node, x: Value) -> Result:
    if node["size"] % 2 == 0:
        node.unsupported("take an LRN of an even size", "make the size odd")
    if x.rank != 4:
        node.unsupported(f"take an LRN of rank {x.rank}", "reshape its input to rank 4")
    return x.shape


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_norm(node: Node, x: Value, scale: Value, bias: Value | None = None) -> list[Result]:
    axis = node.axis(node.get("axis", -1), x.rank)
    node.require(at_least(size_of(x.shape[axis:]), 1), "there must be something to normalise")
    if bias and 0 in bias.shape:
        node.presume(FALSE, "its bias cannot be empty")
    for parameter in filter(None, (scale, bias)):
        node.broadcast_to(parameter.shape, x.shape, "its scale and bias")
    statistic = Value(node.dtype("stash_type", FLOAT32), (*x.shape[:axis], *[1] * (x.rank - axis)))
    dtype = x.dtype if node.op == "LayerNormalization" else scale.dtype
    return [Value(dtype, x.shape), statistic, statistic]


@rule("RNN GRU LSTM")
def recurrent(node: Node, x: Value, w: Value, r: Value, *rest: Value | None) -> list[Result]:
    hidden, width = node.ranked(r, 3)[2], _GATES.get(node.op, 4) * r.shape[2]
    directions = 2 if node.get("direction") == "bidirectional" else 1
    node.match_shapes(r.shape, (directions, width, hidden), "its weights must fit each other")
    node.match_shapes(w.shape, (directions, width, node.ranked(x, 3)[2]), "the weights must fit")
    if "hidden_size" not in node.attributes:
        node.unsupported(f"infer the `hidden_size` of a {node.op}", "set that attribute")
    node.match(hidden, node.get("hidden_size", hidden), "its weights must fit `hidden_size`")
    return recurrent_outputs(node, x, hidden, rest)


def recurrent_outputs(
    node: Node, x: Value, hidden: Dim, given: tuple[Value | None, ...]
) -> list[Result]:
    """`given` has the bias, the lengths, the initial states and the peepholes."""
    is_batch_first = node.get("layout")
    length, batch = node.ranked(x, 3)[1::-1] if is_batch_first else node.ranked(x, 3)[:2]
    directions = 2 if node.get("direction") == "bidirectional" else 1
    state = (batch, directions, hidden) if is_batch_first else (directions, batch, hidden)
    for dim in {"RNN": (), "GRU": x.shape}.get(node.op, (batch,)):  # Or else the kernel aborts.
        node.require(at_least(dim, 1), "its input cannot be empty")
    wanted = [
        ((directions, 2 * _GATES.get(node.op, 4) * hidden), "each gate needs its biases"),
        ((batch,), "each row needs a length"),
        *[(state, "each row needs an initial state")] * 2,
        ((directions, 3 * hidden), "each gate needs a peephole"),
    ]
    for value, (shape, reason) in zip(given, wanted, strict=False):
        if value:
            node.match_shapes(value.shape, shape, reason)
    if len(given) > 1 and given[1]:
        require_lengths(node, given[1], length)
    steps = (batch, length, directions, hidden) if is_batch_first else (length, *state)
    return [Value(x.dtype, shape) for shape in (steps, state, state)]
