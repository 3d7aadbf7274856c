"""Fourier transforms, as products with matrices of sines and cosines."""

from __future__ import annotations

import math

from dltypes.lowering import sizes
from dltypes.lowering.graph import Node
from dltypes.lowering.primitives import Size, Unsupported
from dltypes.lowering.rules import rule
from dltypes.lowering.tensor import Tensor, arange, stack, where

# Each matrix then takes 256 MB.
_MAX_LENGTH = 8192


def _transformed(x: Tensor, length: Size, count: Size, sign: int) -> tuple[Tensor, Tensor]:
    """Compute the first `count` real and imaginary parts, along the axis before the last."""
    if sizes.is_at_least(length, _MAX_LENGTH + 1):
        raise Unsupported(f"there is a lowering for transforms of up to {_MAX_LENGTH} elements")
    if not sizes.is_fixed(x.shape[-1]):
        raise Unsupported("its last dim must be fixed, at 1 for real or 2 for complex numbers")
    turns = arange(x.shape[-2]).unsqueeze(1) * arange(count) % length
    angles = turns.cast(x.dtype) / length * (sign * 2 * math.pi)
    cosines, sines, real = angles.unary("cos"), angles.unary("sin"), x.at(-1, 0)
    if x.shape[-1] == 1:
        return real @ cosines, real @ sines
    imaginary = x.at(-1, 1)
    return real @ cosines - imaginary @ sines, real @ sines + imaginary @ cosines


@rule("DFT", shaping=(1,), fixed=(2,))
def dft(node: Node, x: Tensor, stated: Tensor | None = None, given: Tensor | None = None) -> Tensor:
    axis = x.axis(given.numbers()[0] if given else node.get("axis", 1 if node.opset < 20 else -2))
    is_inverse, is_half, size = node.get("inverse"), node.get("onesided"), x.shape[axis]
    gives_reals = is_inverse and is_half
    (length,) = stated.sizes() if stated else [2 * size - 2 if gives_reals else size]
    half = length // 2 + 1
    signal = x.widened().slice(axis, 0, sizes.smaller(size, half if gives_reals else length))
    signal = signal.move(axis, -2).unsqueeze(0)
    if gives_reals:  # Each frequency but the outermost also stands for its mirror image.
        bins = arange(signal.shape[-2]).unsqueeze(1)
        signal = where((bins * 2 % length).equals(0), signal, signal * 2)
    count = half if is_half and not is_inverse else length
    parts = _transformed(signal, length, count, 1 if is_inverse else -1)
    result = stack(parts[: 1 if gives_reals else 2], -1).squeeze(0).move(-2, axis)
    return (result / length if is_inverse else result).cast(x.dtype)


@rule("STFT", shaping=(1, 3))
def stft(
    node: Node, x: Tensor, hop: Tensor, window: Tensor | None = None, stated: Tensor | None = None
) -> Tensor:
    signal = (x.unsqueeze(2) if x.rank == 2 else x).widened()
    (step,), (length,) = hop.sizes(), stated.sizes() if stated else (window or x).shape[:2][-1:]
    starts = arange(sizes.larger((x.shape[1] - length) // step + 1, 0)) * step
    frames = signal.take(starts.unsqueeze(1) + arange(length), 1)
    frames = frames * window.widened().unsqueeze(1) if window else frames
    count = length // 2 + 1 if node.get("onesided", 1) else length
    return stack(_transformed(frames, length, count, -1), -1).cast(x.dtype)
