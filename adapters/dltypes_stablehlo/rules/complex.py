"""Complex numbers inside a model, as pairs of real tensors, and Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dltypes_stablehlo.arrays import concat, others, reshape, reverse, take, window
from dltypes_stablehlo.refusals import Unsupported, for_type
from dltypes_stablehlo.rules.elementwise import converted
from dltypes_stablehlo.rules.reductions import combiner
from dltypes_stablehlo.tensor import Tensor, apply, broadcast, cast, constant, emit, scalar, where
from dltypes_stablehlo.walk import RULES, Step, complex_rule

# Each of these treats the real parts and the imaginary parts alike, and apart.
_LINEAR = """add broadcast_in_dim concatenate dynamic_broadcast_in_dim dynamic_gather dynamic_pad
    dynamic_reshape dynamic_slice dynamic_update_slice gather negate pad real_dynamic_slice reshape
    reverse select slice subtract transpose""".split()


def pair(real: Tensor, imaginary: Tensor) -> Tensor:
    dtype = np.result_type(real.dtype, np.complex64)
    return Tensor(real.builder, dtype, real.shape, parts=(real, imaginary))


def parts(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.parts or (x, broadcast(x.like(0), x.shape))


@complex_rule("func.call", "case", "get_dimension_size", "optimization_barrier")
def passed_on(step: Step, *operands: Tensor) -> list[Tensor]:
    return RULES[step.op.name](step, *operands)  # type: ignore[no-any-return]


@complex_rule(*_LINEAR)
def linear(step: Step, *operands: Tensor) -> Tensor:
    on_reals = _on_reals(step)
    return pair(*(on_reals(*(x.parts[i] if x.parts else x for x in operands)) for i in (0, 1)))


@complex_rule("constant")
def literal(step: Step) -> Tensor:
    return pair(
        _on_reals(step, value=step["value"].real)(), _on_reals(step, value=step["value"].imag)()
    )


@complex_rule("complex")
def join(step: Step, real: Tensor, imaginary: Tensor) -> Tensor:
    return pair(real, imaginary)


@complex_rule("real", "imag")
def part(step: Step, x: Tensor) -> Tensor:
    return parts(x)[1 if step.op.name == "imag" else 0]


@complex_rule("convert")
def convert(step: Step, x: Tensor) -> Tensor:
    if step.dtype.kind != "c":
        return converted(parts(x)[0], step.dtype)
    return pair(*(cast(each, np.finfo(step.dtype).dtype) for each in parts(x)))


@complex_rule("compare")
def compare(step: Step, x: Tensor, y: Tensor) -> Tensor:
    (a, b), (c, d), direction = parts(x), parts(y), step["comparison_direction"]
    if direction not in ("EQ", "NE"):
        raise Unsupported("an order of complex numbers", for_type("complex").hint)
    is_equal = a.equals(c) & b.equals(d)
    return is_equal if direction == "EQ" else ~is_equal


@complex_rule("abs")
def magnitude(step: Step, x: Tensor) -> Tensor:
    """Compute the modulus without squaring either part, which could overflow."""
    a, b = map(abs, parts(x))
    large, small = apply("Max", a, b), apply("Min", a, b)
    is_even = large.equals(small)
    ratio = where(is_even, 1, small / where(is_even, 1, large))
    return large * apply("Sqrt", ratio * ratio + 1)


@complex_rule("multiply", "dot_general")
def product(step: Step, x: Tensor, y: Tensor) -> Tensor:
    (a, b), (c, d), times = parts(x), parts(y), _on_reals(step)
    return pair(times(a, c) - times(b, d), times(a, d) + times(b, c))


@complex_rule("divide")
def divide(step: Step, x: Tensor, y: Tensor) -> Tensor:
    (a, b), (c, d) = parts(x), parts(y)
    scale = apply("Max", abs(c), abs(d))
    is_zero = scale.equals(0)
    # Of an infinite divisor, only the direction is left.
    c, d = (where(abs(part).equals(math.inf), apply("Sign", part), part / scale) for part in (c, d))
    c, d = where(is_zero, 1, c), where(is_zero, 0, d)
    norm = c * c + d * d
    return pair((a * c + b * d) / norm / scale, (b * c - a * d) / norm / scale)


@complex_rule("exponential")
def exponential(step: Step, x: Tensor) -> Tensor:
    real, angle = parts(x)
    size = apply("Exp", real)
    return pair(size * apply("Cos", angle), where(angle.equals(0), 0, size * apply("Sin", angle)))


@complex_rule("reduce")
def total(step: Step, *operands: Tensor) -> Tensor:
    if len(operands) != 2 or combiner(step, step.dtype) != "Add":
        raise Unsupported("a `reduce` of complex numbers that is no sum", for_type("complex").hint)
    (x, start), axes = operands, step["dimensions"]
    shape = [x.shape[axis] for axis in others(x.rank, *axes)]
    more = {"keepdims": 0, "noop_with_empty_axes": 1}
    sums = [emit("ReduceSum", [each], shape, x.builder.sizes(axes), **more) for each in parts(x)]
    return pair(*map(Tensor.__add__, sums, parts(start)))


@complex_rule("fft")
def fft(step: Step, x: Tensor) -> Tensor:
    kind, lengths, last = step["fft_type"], step["fft_length"], x.rank - 1
    both = concat([reshape(each, (*x.shape, 1)) for each in parts(x)], x.rank)
    builder, is_inverse = step.builder, kind in ("IFFT", "IRFFT")
    conjugating = constant(builder, np.array([1, -1], both.dtype))
    # ONNX Runtime's own inverse scales in float32. This one is the transform of the conjugate.
    both = both * conjugating if is_inverse else both
    for axis in range(x.rank - len(lengths), x.rank):
        if kind == "IRFFT" and axis == last:  # The missing half mirrors the given one.
            mirrored = reverse(window(both, last, 1, lengths[-1] - x.shape[last]), [last])
            both = concat([both, mirrored * conjugating], last)
        value = builder.node("DFT", both.value, None, builder.size(axis))
        both = Tensor(builder, both.dtype, both.shape, value)
    both = both * (conjugating / math.prod(lengths)) if is_inverse else both
    if kind == "RFFT":
        both = window(both, last, 0, lengths[-1] // 2 + 1)
    real, imaginary = (take(both, scalar(x.builder, i), x.rank) for i in (0, 1))
    return real if kind == "IRFFT" else pair(real, imaginary)


def _on_reals(step: Step, **attributes: object) -> Callable[..., Tensor]:
    declared = step.op.types[0]._replace(dtype=np.finfo(step.dtype).dtype)
    op = replace(step.op, types=(declared,), attributes={**step.op.attributes, **attributes})
    return lambda *operands: RULES[op.name](Step(step.walk, op), *operands)
