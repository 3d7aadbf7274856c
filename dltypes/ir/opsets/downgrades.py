"""Write a node for the opset before the one at which its op changed.

A rule returns None where only the general case is left, in which whatever is new has to be unused.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from dltypes.core.dtype import DTYPES, DType
from dltypes.ir.nodes import known, operand
from dltypes.ir.opsets.change import Change, Results, Unconvertible, int64
from dltypes.ir.opsets.schemas import admits, defaults_of, parameters_of, schema_at

Rule: TypeAlias = "Callable[[Change], Results | None]"
# By op, and the opset at which it changed.
RULES: dict[tuple[str, int], Rule] = {}

# These rules settle the node's dtypes themselves.
RETYPING = frozenset({("GatherND", 29), ("ScatterND", 29), ("Pow", 12)})

_INT64 = DTYPES["int64"]
_REDUCTIONS = [f"Reduce{k}" for k in "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare".split()]
# These say how to treat a dtype that the earlier opset does not have.
_ABOUT_NEW_DTYPES = ("round_mode", "saturate")
# (op, opset): an attribute, and its values that are new there
_NEW_VALUES = {
    ("Resize", 19): ("coordinate_transformation_mode", ("half_pixel_symmetric",)),
    ("Pad", 19): ("mode", ("wrap",)),
    **{(op, 18): ("reduction", ("max", "min")) for op in ("ScatterElements", "ScatterND")},
    **{(op, 29): ("reduction", ("mean",)) for op in ("ScatterElements", "ScatterND")},
}


def rule(opset: int, *ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update({(op, opset): function for op in ops})
        return function

    return register


def downgraded(new: Change) -> Results | None:
    """`new.opset` is the earlier one. None if the node is right there as it is."""
    op, changed = new.node.op_type, new.opset + 1
    if schema_at(op, new.opset) is None:
        raise Unconvertible
    name, values = _NEW_VALUES.get((op, changed), ("", ()))
    if new.get(name) in values:
        raise Unconvertible(f"`{name}` = {new.get(name)}")
    return RULES.get((op, changed), lambda _: None)(new) or _without_what_is_new(new)


def unadmitted(new: Change) -> str | None:
    """The dtypes of the node that its op does not take at `new.opset`."""
    if (schema := schema_at(new.node.op_type, new.opset)) is None:
        return None
    bound: dict[str, DType] = {}
    for value, parameter in parameters_of(new.node, schema):
        found = new.facts(value)
        if found.dtype is None:
            continue
        if not admits(parameter, found.dtype, found.is_sequence):
            return "a sequence" if found.is_sequence else found.dtype.name
        first = bound.setdefault(parameter.type_str, found.dtype)
        if first is not found.dtype and parameter.is_homogeneous:
            return f"both {first} and {found.dtype}"
    return None


def _without_what_is_new(new: Change) -> Results | None:
    node = new.node
    old, current = (schema_at(node.op_type, opset) for opset in (new.opset, new.opset + 1))
    for side, most in (("inputs", old.max_input), ("outputs", old.max_output)):
        values, parameters = getattr(node, side), getattr(current, side)
        for value, parameter in zip(values[most:], parameters[most:], strict=False):
            if value is not None and value.name:
                raise Unconvertible(f"`{parameter.name}`")
    defaults = defaults_of(node.op_type, new.opset + 1)
    added = [name for name in node.attributes if name not in old.attributes]
    for name in (name for name in added if name not in _ABOUT_NEW_DTYPES):
        value = new.get(name)
        if value != defaults.get(name) and not (name == "dilations" and set(value) <= {1}):
            raise Unconvertible(f"`{name}` = {value}")
    if added or len(node.inputs) > old.max_input:
        return new.repeat(*node.inputs, **dict.fromkeys(added))
    return None


@rule(29, "GatherND", "ScatterND")
def _wide_indices(new: Change) -> Results | None:
    data, indices, *updates = new.node.inputs
    if new.type_of(operand(new.node, 1)) is _INT64:
        return None
    return new.repeat(data, new("Cast", indices, to=ir.DataType.INT64), *updates)


@rule(29, "Gemm")
def _matrices_only(new: Change) -> None:
    if (rank := new.rank(new.x)) != 2:
        raise Unconvertible(f"an input of rank {rank}")


@rule(29, "HammingWindow", "MeanVarianceNormalization")
@rule(21, "GroupNormalization")
def _redefined(new: Change) -> None:
    raise Unconvertible("this definition")


@rule(28, "Mod")
def _floored_floats(new: Change) -> Results | None:
    dtype, divisor = new.type_of(new.x), operand(new.node, 1)
    if new.get("fmod") or dtype.kind != "floating":
        return None
    rest, zero = new("Mod", new.x, divisor, fmod=1), new.number(0, dtype)
    signs = new("Mul", new("Sign", rest), new("Sign", divisor))
    return new("Where", new("Less", signs, zero), new("Add", rest, divisor), rest)


@rule(28, "BitShift")
def _long_shifts(new: Change) -> Results | None:
    """Before, a shift by all the bits or more was not defined."""
    dtype, steps = new.type_of(new.x), operand(new.node, 1)
    if (given := known(steps)) is not None and np.all(given < (dtype.bits or 0)):
        return None
    is_short = new("Less", steps, new.number(dtype.bits or 0, dtype))
    kept = new.cast(is_short, dtype)
    return new("Mul", new.repeat(new.x, new("Mul", steps, kept))[0], kept)


@rule(24, "Attention")
def _short_mask(new: Change) -> None:
    if new.given(3):
        raise Unconvertible("a mask that may be shorter than the keys")


@rule(20, "DFT")
def _dft_axis(new: Change) -> Results:
    (axis,) = new.integers(2, "axis") or [-2]
    return new.repeat(new.x, new.given(1), axis=axis if axis >= 0 else axis + new.rank(new.x))


@rule(20, "GridSample")
def _two_dimensional(new: Change) -> Results:
    if (rank := new.rank(new.x)) != 4:
        raise Unconvertible(f"an input of rank {rank}")
    mode = new.get("mode", "linear")
    return new.repeat(*new.node.inputs, mode=mode if mode == "nearest" else f"bi{mode}")


@rule(18, *_REDUCTIONS)
@rule(13, "ReduceSum")
def _reduced_axes(new: Change) -> Results:
    axes = new.integers(1, "axes")
    if not axes and new.get("noop_with_empty_axes"):
        # It still takes each element's square or logarithm, as over an axis of size 1.
        x = new.with_axes("Unsqueeze", new.x, [0])
        return new.repeat(x, axes=[0], keepdims=0, noop_with_empty_axes=None)
    return new.repeat(new.x, axes=axes or None, noop_with_empty_axes=None)


@rule(18, "Split")
def _uneven_parts(new: Change) -> Results | None:
    if (count := new.get("num_outputs")) is None:
        return None
    axis, dims = new.get("axis", 0), new.facts(new.x).dims
    if dims and (size := dims[axis]) is not None:
        part = -(-size // count)
        sizes = int64([part] * (count - 1) + [size - part * (count - 1)])
        return new.repeat(new.x, sizes, num_outputs=None)
    whole = new.size(new.x, [axis])
    each = new("Div", new("Add", whole, int64(count - 1)), int64(count))
    last = new("Sub", whole, new("Mul", each, int64(count - 1)))
    return new.repeat(new.x, new("Concat", *[each] * (count - 1), last, axis=0), num_outputs=None)


def _for_all_axes(new: Change, values: ir.Value, axes: list[int], others: ir.Value) -> ir.Value:
    """`values` has a row of numbers for `axes`, or two in a row. `others` has those for all."""
    rank = new.rank(new.x)
    rows = 1 if new.node.op_type == "Resize" and values is not new.given(1) else 2
    places = [row * rank + axis % rank for row in range(rows) for axis in axes]
    if (given := known(values)) is not None and (rest := known(others)) is not None:
        (merged := rest.copy())[places] = given
        return new.literal(merged)
    order = [places.index(p) if p in places else len(places) + p for p in range(rows * rank)]
    return new("Gather", new("Concat", values, others, axis=0), int64(order))


@rule(18, "Pad")
def _padded_axes(new: Change) -> Results | None:
    if (axes := new.integers(3, "axes")) is None:
        return None
    zeros = new.literal(int64([0] * 2 * new.rank(new.x)))
    return new.repeat(new.x, _for_all_axes(new, operand(new.node, 1), axes, zeros), new.given(2))


@rule(18, "Resize")
def _resized_axes(new: Change) -> Results | None:
    policy, is_nearest = (
        new.get("keep_aspect_ratio_policy"),
        new.get("mode", "nearest") == "nearest",
    )
    roi, scales, sizes = (
        None if value is None or new.facts(value).dims == (0,) else value
        for value in map(new.given, (1, 2, 3))
    )
    if new.get("antialias") and not is_nearest:
        raise Unconvertible("`antialias`")
    if sizes and policy not in (None, "stretch"):
        raise Unconvertible(f"`keep_aspect_ratio_policy` = {policy}")
    if axes := list(new.get("axes", ())):
        rank = new.rank(new.x)
        if roi:
            whole = np.repeat([0, 1], rank).astype(new.type_of(roi).name)
            roi = _for_all_axes(new, roi, axes, new.literal(whole))
        scales = scales and _for_all_axes(new, scales, axes, new.literal(np.ones(rank, "f4")))
        sizes = sizes and _for_all_axes(new, sizes, axes, new("Shape", new.x))
    unused = dict.fromkeys(("antialias", "axes", "keep_aspect_ratio_policy"))
    return new.repeat(new.x, roi, scales, sizes, **unused)


@rule(18, "OptionalGetElement", "OptionalHasElement")
def _optionals_only(new: Change) -> Results | None:
    given = new.given(0)
    if given is not None and not isinstance(given.type, ir.TensorType | ir.SequenceType):
        return None
    is_question = new.node.op_type == "OptionalHasElement"
    return new.literal(np.array(given is not None)) if is_question else new.x


@rule(16, "RoiAlign")
def _pixel_centres(new: Change) -> Results:
    if (mode := new.get("coordinate_transformation_mode", "half_pixel")) != "output_half_pixel":
        raise Unconvertible(f"`coordinate_transformation_mode` = {mode}")
    return new.repeat(*new.node.inputs, coordinate_transformation_mode=None)


@rule(15, "Shape")
def _some_dims(new: Change) -> Results | None:
    start, end = new.get("start", 0), new.get("end")
    if not start and end is None:
        return None
    last = np.iinfo(np.int32).max if end is None else end
    return new("Slice", new("Shape", new.x), int64([start]), int64([last]))


@rule(14, "Reshape")
def _literal_zeros(new: Change) -> Results | None:
    """Before, a 0 in the shape always stood for the input's own size on that axis."""
    if not new.get("allowzero"):
        return None
    x, shape = new.x, operand(new.node, 1)
    sizes = new.fixed(shape)
    if (sizes is None or 0 in sizes) and not new.facts(x).is_never_empty:
        # So the input is first given a 0 on each of those axes. It is empty if there is one.
        rank = new.rank(new.node.outputs[0])
        x = new("Reshape", x, int64([-1] + [1] * (rank - 1)))
        is_kept = new("Not", new("Equal", shape, int64(0)))
        ends = new("Mul", new("Shape", x), new.cast(is_kept, _INT64))
        x = new("Slice", x, int64([0] * rank), ends)
    return new.repeat(x, shape, allowzero=None)


@rule(13, "Squeeze", "Unsqueeze")
def _axes_as_attribute(new: Change) -> Results:
    axes = new.integers(1, "axes")
    return new.x if axes == [] else new.repeat(new.x, axes=axes and sorted(axes))


@rule(13, "Split")
def _sizes_as_attribute(new: Change) -> Results | None:
    if (sizes := new.given(1)) is None:
        return None
    if (fixed := new.fixed(sizes)) is not None:
        return new.repeat(new.x, split=fixed)
    parts = [new("Gather", sizes, int64([index])) for index in range(len(new.node.outputs))]
    bounds = accumulate(parts, lambda a, b: new("Add", a, b), initial=new.literal(int64([0])))
    return [new("Slice", new.x, *ends, int64([new.get("axis", 0)])) for ends in pairwise(bounds)]


@rule(13, "Hardmax", "LogSoftmax", "Softmax")
def _one_axis(new: Change) -> Results:
    """Before, it went over the axis and all after it together."""
    axis = new.get("axis", -1)
    if axis in (-1, None) or axis == new.rank(new.x) - 1:
        return new.repeat(new.x, axis=-1)
    order = list(range(new.rank(new.x)))
    order[axis], order[-1] = order[-1], order[axis]
    return new("Transpose", new.repeat(new("Transpose", new.x, perm=order), axis=-1)[0], perm=order)


@rule(13, "Resize")
def _empty_inputs(new: Change) -> Results:
    roi, scales = (new.given(index) or np.zeros(0, "f4") for index in (1, 2))
    return new.repeat(new.x, roi, scales, new.given(3))


@rule(12, "Constant")
def _as_tensor(new: Change) -> Results | None:
    if {"value", "sparse_value"}.intersection(new.node.attributes):
        return None
    return new("Constant", value=ir.convenience.get_const_tensor(new.node.outputs[0]))


@rule(12, "Dropout")
def _inference_only(new: Change) -> Results:
    if any(new.integers(2, "training_mode") or ()):
        raise Unconvertible("`training_mode` on")
    if len(new.node.outputs) == 1:
        return new.x
    true = ir.tensor(np.array([True]))
    return [new.x, new("ConstantOfShape", new("Shape", new.x), value=true)]


@rule(12, "Pow")
def _one_dtype(new: Change) -> Results | None:
    dtype, exponent = new.type_of(new.x), operand(new.node, 1)
    if dtype.kind != "floating":
        raise Unconvertible(dtype.name)
    if new.type_of(exponent) is dtype:
        return None
    return new.repeat(new.x, new.cast(exponent, dtype))
