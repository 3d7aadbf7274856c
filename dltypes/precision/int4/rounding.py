"""Round one matrix in blocks, and measure what each setting does to its product."""

from __future__ import annotations

import numpy as np

from dltypes.precision.int4.matrices import FLOAT, SMALLEST_BLOCK, Matrix, Setting
from dltypes.protocols import Array, registry
from dltypes.protocols.precision import Blocks

NEAREST, K_QUANT, GPTQ = "round-to-nearest", "k-quant", "GPTQ"
_BLOCKS = (32, 64, 128)
# The columns are rounded apart from each other, so a few tell of all.
_COLUMNS = 192
_CHUNK_VALUES = 1 << 22


def rounded(array: Array, setting: Setting, hessian: Array | None = None) -> Blocks:
    tools, spare = registry.adapter("onnx").block_quantizers(), -len(array) % setting.block
    array = np.pad(array, ((0, spare), (0, 0)))
    if setting.method == GPTQ and hessian is not None:
        return tools.gptq(array, setting.bits, setting.block, np.pad(hessian, (0, spare)))
    quantize = tools.k_quant if setting.method == K_QUANT else tools.round_to_nearest
    parts = np.array_split(array, min(-(-array.size // _CHUNK_VALUES), array.shape[1]), axis=1)
    found = [quantize(part, setting.bits, setting.block) for part in parts]
    return Blocks(*map(np.concatenate, zip(*found, strict=True)))


def values_of(blocks: Blocks, rows: int) -> Array:
    steps = blocks.codes - blocks.zeros[..., None].astype(np.float32)
    return np.asarray((steps * blocks.scales[..., None]).reshape(len(steps), -1)[:, :rows].T)


def plainest(matrix: Matrix) -> Setting:
    return Setting(4, _blocks(matrix)[0], NEAREST)


def local_errors(
    matrix: Matrix, inputs: Array | None, hessian: Array | None
) -> dict[Setting, float]:
    """The squared error of its product with `inputs`, for each size and the best method.

    With no inputs, and for a table, it is the error of the weights themselves.
    """
    columns = np.random.default_rng(0).permutation(matrix.array.shape[1])[:_COLUMNS]
    array, first = np.ascontiguousarray(matrix.array[:, columns]), plainest(matrix)
    inputs = None if matrix.lookups or inputs is None or not inputs.any() else inputs

    def error(setting: Setting) -> float:
        wrong = values_of(rounded(array, setting, hessian), len(array)) - array
        return _squares(wrong if inputs is None else inputs @ wrong)

    methods = [NEAREST, K_QUANT, *([] if inputs is None or hessian is None else [GPTQ])]
    errors = {setting: error(setting) for setting in (first._replace(method=m) for m in methods)}
    best = min(errors, key=errors.__getitem__)
    for block in _blocks(matrix):
        for setting in (best._replace(block=block), Setting(8, block, NEAREST)):
            errors[setting] = errors[setting] if setting in errors else error(setting)
    return errors if inputs is None else _with_rounded_inputs(errors, inputs, array)


def _with_rounded_inputs(
    errors: dict[Setting, float], inputs: Array, array: Array
) -> dict[Setting, float]:
    """The fast kernel rounds each block of its input to int8, which a huge channel can spoil."""
    added = {}
    for block in {setting.block for setting in errors}:
        runs = np.pad(inputs, ((0, 0), (0, -len(array) % block))).reshape(len(inputs), -1, block)
        steps = np.abs(runs).max(-1, keepdims=True) / 127 + np.finfo(np.float32).tiny
        wrong = (np.rint(runs / steps) * steps - runs).reshape(len(inputs), -1)
        added[block] = _squares(wrong[:, : len(array)] @ array)
    found = {setting: error + added[setting.block] for setting, error in errors.items()}
    # Float32 takes twice as long, so it must halve the error. At 8 bits it has no fast kernel.
    return found | {
        setting._replace(accuracy=FLOAT): error
        for setting, error in errors.items()
        if setting.bits == 4 and added[setting.block] > error
    }


def _blocks(matrix: Matrix) -> list[int]:
    fitting = (size for size in _BLOCKS if size <= len(matrix.array) and matrix.takes(size))
    return list(fitting) or [SMALLEST_BLOCK]


def _squares(x: Array) -> float:
    return float(np.nan_to_num(np.square(x, dtype=np.float64).sum(), nan=np.inf))
