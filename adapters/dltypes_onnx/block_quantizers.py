"""ONNX Runtime's weight quantizers for MatMulNBits, one matrix at a time.

Its `MatMulNBitsQuantizer` takes a whole model, with one setting for all nodes, and configures
logging as it is imported. These are the functions that it calls.
"""

from __future__ import annotations

import numpy as np
from onnxruntime.capi import _pybind_state as kernels
from onnxruntime.quantization.neural_compressor import weight_only

from dltypes.protocols import Array
from dltypes.protocols.precision import Blocks

_DAMPING = 0.01
_ON_THE_GRID = 1e-3


def round_to_nearest(matrix: Array, bits: int, size: int) -> Blocks:
    (rows, columns), per_byte = matrix.shape, 8 // bits
    count = rows // size
    packed = np.zeros((columns, count, size // per_byte), np.uint8)
    zeros = np.zeros((columns, -(-count // per_byte)), np.uint8)
    scales = np.zeros((columns, count), np.float32)
    quantize = kernels.quantize_matmul_8bits if bits == 8 else kernels.quantize_matmul_4bits
    quantize(packed, np.ascontiguousarray(matrix), scales, zeros, size, columns, rows, False)
    if bits == 4:
        packed, zeros = (np.stack([x & 15, x >> 4], -1) for x in (packed, zeros))
    codes = packed.reshape(columns, count, size)
    return Blocks(codes, scales, zeros.reshape(columns, -1)[:, :count])


def k_quant(matrix: Array, bits: int, size: int) -> Blocks:
    with np.errstate(all="ignore"):
        codes, scales, zeros = weight_only.quant_tensor_k_quant_cpu(matrix.T, bits, size)
    grid = (matrix.shape[1], -1)
    return Blocks(
        codes.astype(np.uint8).reshape(*grid, size),
        scales.astype(np.float32).reshape(grid),
        zeros.reshape(grid),
    )


def gptq(matrix: Array, bits: int, size: int, hessian: Array) -> Blocks:
    """The blocks that matter most go first, and within each its rows that matter most."""
    energies = np.diag(hessian).reshape(-1, size)
    within = np.argsort(-energies, axis=1) + np.arange(0, energies.size, size)[:, None]
    order = within[np.argsort(-energies.max(1))].ravel()
    # It would erase the weights of a channel that the samples left at 0.
    ordered = hessian[np.ix_(order, order)].astype(np.float64)
    ordered += np.eye(len(order)) * (1e-6 * energies.mean() or 1)
    found = weight_only.gptq(matrix[order], ordered, bits, size, "asym", size, _DAMPING)
    values = np.empty_like(found)
    values[order] = found
    return _on_their_grid(values.T.reshape(matrix.shape[1], -1, size), bits)


def _on_their_grid(values: Array, bits: int) -> Blocks:
    """GPTQ returns the rounded values alone. A block's range is a whole number of its steps."""
    low = np.minimum(values.min(-1), 0)
    spans = np.maximum(values.max(-1), 0) - low
    scales, is_open = np.where(spans > 0, spans, 1) / ((1 << bits) - 1), spans > 0
    for steps in range((1 << bits) - 1, 0, -1):
        places = values[is_open] * (steps / spans[is_open])[:, None]
        fits = np.zeros_like(is_open)
        fits[is_open] = np.abs(places - np.rint(places)).max(-1, initial=0) < _ON_THE_GRID
        scales[fits], is_open = spans[fits] / steps, is_open & ~fits
    zeros = np.rint(-low / scales)
    codes = np.clip(np.rint(values / scales[..., None]) + zeros[..., None], 0, (1 << bits) - 1)
    return Blocks(codes.astype(np.uint8), scales.astype(np.float32), zeros.astype(np.uint8))
