"""Convolution, pooling, and the other ops that slide a window."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from dltypes.inference.node import Node, Result, rule
from dltypes.inference.rules.indexing import require_from_zero
from dltypes.inference.values import Reach, Shape, Unknown, Value, size_of
from dltypes.symbolic.constraint import any_of, at_least, at_most, equal
from dltypes.symbolic.dim import Call, Dim, terms_of

_TOO_SMALL = "the padded input must be as large as the kernel"


def _windows(
    node: Node, space: Shape, kernel: Sequence[Dim]
) -> list[tuple[Dim, Dim, int, int, int]]:
    """For each axis: its size, the kernel's reach, the stride, and the pads before and after."""
    count = len(space)
    node.expect(len(kernel) == count > 0, "the kernel must have the input's rank")
    for name, each in (("dilations", 1), ("output_padding", 1), ("pads", 2), ("strides", 1)):
        if name in node.attributes and len(node[name]) != each * count:
            node.fail(f"`{name}` needs {each * count} numbers for {count} axes")
    if "Conv" in node.op and node.get("pads") and node.get("auto_pad", "NOTSET") != "NOTSET":
        node.invalid("it cannot have both `pads` and `auto_pad`")
    for size in kernel:
        node.require(at_least(size, 1), "the kernel cannot be empty")
    if stated := node.get("kernel_shape"):
        node.match_shapes(kernel, stated, "the weights must fit `kernel_shape`")
    dilations, strides = (node.get(name) or (1,) * count for name in ("dilations", "strides"))
    pads = (node.get("auto_pad", "NOTSET") == "NOTSET" and node.get("pads")) or (0,) * 2 * count
    reach = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    return list(zip(space, reach, strides, pads[:count], pads[count:], strict=True))


def _is_same(node: Node) -> bool:
    return bool(node.get("auto_pad", "").startswith("SAME"))


def _steps(node: Node, room: Dim, stride: int) -> Dim:
    """`room // stride`, taken inside a `max`, so that a stack of layers gives a short form."""
    offset = terms_of(room).get((), 0)
    match list(terms_of(room - offset).items()):
        case [((Call(op="max", args=args),), 1)]:
            return reduce(node.facts.most, ((arg + offset) // stride for arg in args))
    return room // stride


def convolved(node: Node, space: Shape, kernel: Sequence[Dim]) -> Shape:
    dims = []
    for size, reach, stride, before, after in _windows(node, space, kernel):
        room = size - 1 if _is_same(node) else size + before + after - reach
        node.require(at_least(room, 0), _TOO_SMALL)
        dims.append(_steps(node, room, stride) + 1)
    return tuple(dims)


def _per_filter(node: Node, w: Value, *settings: Value | None) -> None:
    for count in (size_of(setting.shape) for setting in settings if setting):
        fits = any_of([equal(count, 1), equal(count, w.shape[0])])
        node.require(fits, "it needs one scale and zero point, or one for each filter")


@rule("Conv ConvInteger")
def conv(node: Node, x: Value, w: Value, bias: Value | None = None, *rest: Value | None) -> Value:
    node.expect(x.rank == w.rank >= 3, "the input must have the rank of the weights")
    node.match(x.shape[1], w.shape[1] * node.get("group", 1), "the channels must fit the weights")
    node.require(equal(w.shape[0] % node.get("group", 1), 0), "the filters must divide into groups")
    if node.op == "ConvInteger":
        _per_filter(node, w, *rest)
    elif bias:
        node.match_shapes(bias.shape, w.shape[:1], "each filter needs a bias")
    shape = (x.shape[0], w.shape[0], *convolved(node, x.shape[2:], w.shape[2:]))
    return Value(x.dtype, shape)


@rule("QLinearConv")
def quantized_conv(node: Node, *inputs: Value) -> Result:
    result = conv(node, inputs[0], inputs[3], *inputs[8:])
    _per_filter(node, inputs[3], *inputs[4:6])
    return result


@rule("DeformConv")
def deform_conv(node: Node, x: Value, w: Value, offset: Value, *rest: Value | None) -> Result:
    space = convolved(node, x.shape[2:], w.shape[2:])
    node.require(
        equal(x.shape[1] % node.get("offset_group", 1), 0), "the channels must divide into groups"
    )
    if x.rank != 4:
        node.unsupported(f"deform a convolution of rank {x.rank}", "reshape it to rank 4")
    taps = node.get("offset_group", 1) * size_of(w.shape[2:])
    node.match_shapes(
        offset.shape, (x.shape[0], taps * len(space), *space), "each tap needs offsets"
    )
    if len(rest) > 1 and rest[1]:
        node.match_shapes(rest[1].shape, (x.shape[0], taps, *space), "each tap needs a mask")
    return conv(node, x, w, *rest[:1])


@rule("ConvTranspose")
def conv_transpose(node: Node, x: Value, w: Value, bias: Value | None = None) -> Result:
    node.expect(x.rank == w.rank >= 3, "the input must have the rank of the weights")
    node.match(x.shape[1], w.shape[0], "the channels must fit the weights")
    node.require(
        equal(x.shape[1] % node.get("group", 1), 0), "the channels must divide into groups"
    )
    filters = w.shape[1] * node.get("group", 1)
    if bias:
        node.match_shapes(bias.shape, [filters], "each filter needs a bias")
    windows = _windows(node, x.shape[2:], w.shape[2:])
    extras, fixed = node.get("output_padding") or (0,) * len(windows), node.get("output_shape")
    node.expect(not fixed or len(fixed) in (len(windows), x.rank), "it needs a size for each axis")
    dims, dilations = [], node.get("dilations") or (1,) * len(windows)
    for axis, (size, reach, stride, before, after) in enumerate(windows):
        if extras[axis] >= max(stride, dilations[axis]):
            node.invalid("`output_padding` must be below the stride or the dilation")
        node.presume(at_least(size, 1), "its input cannot be empty")
        full = (size - 1) * stride + reach + extras[axis]
        if fixed:
            dim = fixed[axis - len(windows)]
            # The pads make up the difference, and there can be no whole step to spare.
            node.require(at_most(dim, full + stride - 1), f"the input is too small for {dim}")
        else:
            dim = node.facts.least(full, size * stride) if _is_same(node) else full - before - after
        node.require(at_least(dim, 1), "the pads leave nothing")
        dims.append(dim)
    return (x.shape[0], filters, *dims)


def check_pooled(node: Node, x: Value) -> None:
    node.expect(x.rank >= 3, "it needs a batch, channels and at least one more axis")
    if x.rank > 5:
        node.unsupported("pool over more than three axes", "merge some axes, or use a reduction")
    for dim in x.shape[1:]:
        node.require(
            any_of([at_least(dim, 1), equal(x.shape[0], 0)]), "only the batch can be empty"
        )


@rule("AveragePool LpPool MaxPool")
def pool(node: Node, x: Value) -> list[Result]:
    check_pooled(node, x)
    dims, kernel = [], node["kernel_shape"]
    # The flat index of the last element that a window covers.
    last = x.shape[0] * x.shape[1] - 1
    if any(pad >= size for pad, size in zip(node.get("pads", ()), kernel * 2, strict=False)):
        node.unsupported("pad a pool by as much as its kernel", "pad with a Pad node before it")
    if _is_same(node) and max(node.get("dilations") or [1]) > 1:
        raise Unknown("ONNX Runtime leaves the dilation out when it pads to the same size")
    for size, reach, stride, before, after in _windows(node, x.shape[2:], kernel):
        if _is_same(node) and not node.facts.holds(at_least(reach, (size - 1) % stride + 1)):
            node.unchecked("a stride beyond the kernel can make its pads negative")
        room = size - 1 if _is_same(node) else size + before + after - reach
        if node.get("ceil_mode") == 1 and not _is_same(node):
            # A last window that would start in the padding is left out.
            ends = (room + stride - 1, size + before - 1)
            dim = node.facts.least(*(_steps(node, end, stride) for end in ends)) + 1
        else:
            # ONNX Runtime divides towards 0, so a window that overhangs a little still counts.
            overhang = node.facts.least(_steps(node, room + stride - 1, stride), 0)
            dim = node.facts.most(_steps(node, room, stride) + 1, overhang + 1)
        node.require(at_least(dim, 0), _TOO_SMALL)
        node.ordinarily(at_least(room, 0))
        dims.append(dim)
        if node.output_count > 1:
            is_exact = not (_is_same(node) or node.get("storage_order"))
            end = node.facts.least(size, (dim - 1) * stride - before + reach) if is_exact else size
            last = last * size + end - 1
    shape = (*x.shape[:2], *dims)
    return [shape, Value(None, shape, reach=Reach((last + 1,)))]


@rule("MaxUnpool")
def unpool(node: Node, x: Value, indices: Value, shape: Value | None = None) -> Result:
    node.match_shapes(x.shape, indices.shape, "each value needs an index")
    windows = _windows(node, x.shape[2:], node["kernel_shape"])
    dims = ((size - 1) * stride + reach - a - b for size, reach, stride, a, b in windows)
    least = (*x.shape[:2], *dims)
    for dim in least[2:]:
        node.require(at_least(dim, 1), "the pads leave nothing")
    given = node.sizes(shape) if shape else least
    node.expect(len(given) == x.rank, "it needs a size for each axis")
    node.match_shapes(given[:2], x.shape[:2], "it must keep the batch and the channels")
    node.require(at_most(size_of(least), size_of(given)), "the output must hold every window")
    require_from_zero(node, indices, size_of(given))
    return given


@rule("Col2Im")
def columns_to_image(node: Node, x: Value, image: Value, block: Value) -> Result:
    (batch, rows, count), space, kernel = node.ranked(x, 3), node.sizes(image), node.sizes(block)
    node.match(count, size_of(convolved(node, space, kernel)), "each block needs a column")
    node.require(equal(rows % size_of(kernel), 0), "the rows must divide into blocks")
    return (batch, rows // size_of(kernel), *space)
