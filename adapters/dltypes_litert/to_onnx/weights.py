"""A constant of a TFLite graph. Its values are read only when they are needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dltypes.core.dtype import DTYPES, DType
from dltypes.formats.blob import damaged
from dltypes.formats.tflite.model import Subgraph
from dltypes.formats.tflite.tensor import Sparsity, Tensor
from dltypes.protocols import Array

# ONNX has 2-bit integers only from opset 25 on.
_STORED_AS = {DTYPES["int2"]: DTYPES["int8"]}
_MAX_ELEMENTS = 1 << 31


class Unsupported(Exception):
    """The message says why an op has no ONNX form, or is empty if it never has one."""


@dataclass(frozen=True)
class Weight:
    """`real = (values - zeros) * scales`, if it has scales.

    Those have its rank. Along an axis there is one for all, one for each index, or one for each
    `block` of indices. `key` is the same for weights that have the same values.
    """

    name: str
    key: Hashable
    dtype: DType
    shape: tuple[int, ...]
    values: Callable[[], Array]
    scales: Array | None = None
    zeros: Array | None = None
    block: int = 0

    def transposed(self, order: Sequence[int]) -> Weight:
        """Axes of size 1 are put in front, until it has the rank of `order`."""
        lead = (1,) * (len(order) - len(self.shape))

        def moved(array: Array) -> Array:
            return array.reshape(lead + array.shape).transpose(order)

        return replace(
            self,
            key=(self.key, *order),
            shape=tuple((lead + self.shape)[axis] for axis in order),
            values=lambda: moved(self.values()),
            scales=None if self.scales is None else moved(self.scales),
            zeros=None if self.zeros is None else moved(self.zeros),
        )

    def unsigned(self) -> Weight:
        """The same numbers. Without VNNI, x86 saturates when it sums products of signed bytes."""
        if self.dtype.name != "int8" or self.scales is None:
            return self
        return replace(
            self,
            key=(self.key, "unsigned"),
            dtype=DTYPES["uint8"],
            values=lambda: self.values().view(np.uint8) ^ 128,
            zeros=(np.zeros_like(self.scales) if self.zeros is None else self.zeros) + 128.0,
        )

    def dequantized(self) -> Weight:
        def spread(array: Array) -> Array:
            for axis, (count, size) in enumerate(zip(array.shape, self.shape, strict=True)):
                if count not in (1, size):
                    array = array.take(np.arange(size) // self.block, axis)
            return array

        def values() -> Array:
            real = self.values().astype(np.float64 if self.dtype.bits == 64 else np.float32)
            real = real if self.zeros is None else real - spread(self.zeros).astype(real.dtype)
            return np.asarray(real if self.scales is None else real * spread(self.scales), "f4")

        return Weight(self.name, (self.key, "real"), DTYPES["float32"], self.shape, values)


def weight_of(tensor: Tensor, graph: Subgraph) -> Weight:
    plain, shape = _plain(tensor), tensor.sizes
    if tensor.has_custom_quantization:
        raise Unsupported(f"`{tensor.name}` has a quantization scheme of its own")
    if blocks := tensor.blocks:
        counts = [size if axis in blocks.axes else 1 for axis, size in enumerate(shape)]
        if blocks.size > 0:
            counts = [*(counts if blocks.axes else shape)[:-1], -(-shape[-1] // blocks.size)]
        scales, zeros = (
            None if index < 0 else _plain(graph.tensor(index)).values().reshape(counts)
            for index in (blocks.scales, blocks.zero_points)
        )
        if scales is None:
            raise damaged(f"`{tensor.name}` is quantized in blocks, and has no scales")
        return replace(plain, scales=scales.astype("f4"), zeros=zeros, block=max(blocks.size, 0))
    if tensor.dtype.kind != "integer" or not (found := tensor.spec.quantization):
        return plain
    counts = [size if axis == found.axis else 1 for axis, size in enumerate(shape)]
    scales = np.array(found.scale, "f4").reshape(counts)
    zeros = np.broadcast_to(found.zero_point or (0,), scales.size).reshape(counts)
    return replace(plain, scales=scales, zeros=zeros if zeros.any() else None)


def _plain(tensor: Tensor) -> Weight:
    data, dtype, count = tensor.data, tensor.dtype, math.prod(tensor.sizes)
    if data is None:
        raise Unsupported(f"the values of `{tensor.name}` are outside the file")
    if not dtype.bits or dtype.kind == "complex":
        raise Unsupported(f"`{tensor.name}` is a constant of {dtype}")
    if min(tensor.sizes, default=0) < 0 or count > _MAX_ELEMENTS:
        raise damaged(f"`{tensor.name}` has a negative dim, or over {_MAX_ELEMENTS:,} elements")
    # `values` runs while the model is written, which is too late to report damage.
    needed = count
    if sparsity := tensor.sparsity():
        try:
            needed = int(_positions(sparsity, tensor.sizes)[1].max(initial=-1)) + 1
        except (LookupError, ValueError):
            raise damaged(f"the indices of the sparse weight `{tensor.name}` are wrong") from None
    if data.size < dtype.nbytes((needed,)):
        raise damaged(f"the weight `{tensor.name}` has fewer bytes than its shape needs")

    def values() -> Array:
        stored = _elements(data.read_concurrently(0, data.size), dtype)
        if sparsity is None:
            return stored[:count].reshape(tensor.sizes)
        positions, places = _positions(sparsity, tensor.sizes)
        dense = np.zeros(count, stored.dtype)
        dense[positions] = stored[places]
        return dense.reshape(tensor.sizes)

    return Weight(tensor.name, tensor, _STORED_AS.get(dtype, dtype), tensor.sizes, values)


def _elements(data: bytes, dtype: DType) -> Array:
    bits, native = dtype.bits or 0, _STORED_AS.get(dtype, dtype).to("numpy")
    if bits >= 8 or dtype.kind == "bool":
        return np.frombuffer(data, native, len(data) // np.dtype(native).itemsize)
    # The first element is in the lowest bits. A shift to the top and back gives it its sign.
    packed = np.frombuffer(data, np.int8 if dtype.signed else np.uint8)
    to_top = np.arange(8 - bits, -1, -bits, dtype=packed.dtype)
    return np.asarray(((packed[:, None] << to_top) >> (8 - bits)).ravel().astype(native))


def _positions(sparsity: Sparsity, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Of each value in the flat dense tensor, and as stored. Each is a leaf of the levels' tree."""
    places, coordinates = np.zeros(1, np.int64), list[Array]()
    for level in sparsity.levels:
        segments = np.array(level.segments, np.int64)
        if level.size is None:
            starts, counts = segments[places], segments[places + 1] - segments[places]
        else:
            starts, counts = places * level.size, np.full(len(places), level.size)
        if counts.sum() > math.prod(shape):
            raise ValueError
        parents = np.repeat(np.arange(len(places)), counts)
        offsets = np.arange(len(parents)) - (np.cumsum(counts) - counts)[parents]
        places = starts[parents] + offsets
        own = np.array(level.indices, np.int64)[places] if level.size is None else offsets
        coordinates = [*(each[parents] for each in coordinates), own]
    index = dict(zip(sparsity.order, coordinates, strict=True))
    for block, axis in enumerate(sparsity.blocked_axes, len(shape)):
        size = sparsity.levels[sparsity.order.index(block)].size or 0
        index[axis] = index[axis] * size + index.pop(block)
    if (places < 0).any():
        raise ValueError
    return np.ravel_multi_index([index[axis] for axis in sorted(index)], shape), places
