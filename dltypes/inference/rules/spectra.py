"""Fourier transforms."""

from __future__ import annotations

from dltypes.inference.node import Node, Result, rule
from dltypes.inference.values import Value, replaced
from dltypes.symbolic.constraint import all_of, at_least, at_most, equal
from dltypes.symbolic.dim import Dim


def _check_parts(node: Node, parts: Dim, must_be_real: object) -> None:
    node.require(all_of([at_least(parts, 1), at_most(parts, 2)]), "a number has 1 or 2 parts")
    if must_be_real:
        # ONNX Runtime tests only a size that it knows as it loads the model.
        require = node.require if isinstance(parts, int) else node.presume
        require(equal(parts, 1), "a one-sided transform needs a real signal")


@rule("DFT")
def fourier(node: Node, x: Value, length: Value | None = None, axis: Value | None = None) -> Result:
    default = node.get("axis", 1) if node.opset < 20 else -2
    along = node.axis((node.integers(axis) or [default])[0], x.rank)
    node.expect(along < x.rank - 1, "its last axis is for the real and imaginary parts")
    is_real = node.get("onesided") and node.get("inverse")
    _check_parts(node, x.shape[-1], node.get("onesided") and not is_real)
    if is_real:
        node.match(x.shape[-1], 2, "an inverse one-sided transform needs a complex signal")
    size = 2 * (x.shape[along] - 1) if is_real else x.shape[along]
    size = node.size(node.scalar(length)) if length else size
    (node.require if length else node.presume)(at_least(size, 1), "the signal must not be empty")
    size = size // 2 + 1 if node.get("onesided") and not is_real else size
    return (*replaced(x.shape, along, size)[:-1], 1 if is_real else 2)


@rule("STFT")
def short_time_fourier(
    node: Node, x: Value, step: Value, window: Value | None = None, length: Value | None = None
) -> Result:
    batch, samples = node.ranked(x, 2, 3)[:2]
    if x.rank == 3:
        _check_parts(node, x.shape[2], must_be_real=False)
    if not (window or length):
        node.unsupported("take an STFT with no window and no frame length", "give it either")
    frame = node.size(node.scalar(length)) if length else window.shape[0] if window else samples
    if window:
        node.match_shapes(window.shape, [frame], "the window must be as long as a frame")
    node.require(at_least(frame, 1), "a frame cannot be empty")
    hop = node.size(node.scalar(step))
    node.require(at_least(hop, 1), "its step is 0")
    node.require(at_least(samples, frame), "the signal must be as long as a frame")
    bins = frame // 2 + 1 if node.get("onesided", 1) else frame
    return (batch, (samples - frame) // hop + 1, bins, 2)
