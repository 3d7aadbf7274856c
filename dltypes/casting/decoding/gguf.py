"""Decode GGUF's block types. Each function gives the codes, the scales and the offsets of blocks.

Every scale and offset is exact in float32. The types with large codebooks are left to gguf-py.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dltypes.casting.decoding.fields import every_value
from dltypes.casting.rules import FLOAT32
from dltypes.core.dtype import DType
from dltypes.errors import FileError
from dltypes.formats.gguf import Blocks, BlockType
from dltypes.formats.quantized.packed import E2M1, E4M3
from dltypes.protocols import Array
from dltypes.system import packages

_NONLINEAR = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8
)
# Where a block has its float16 scales. The first multiplies its codes.
_HALVES = {
    **dict.fromkeys("Q4_0 Q5_0 Q8_0 IQ1_S IQ2_S IQ2_XS IQ2_XXS IQ3_S IQ3_XXS".split(), (0,)),
    **dict.fromkeys("IQ4_NL IQ4_XS Q1_0".split(), (0,)),
    **dict.fromkeys("Q4_1 Q5_1 Q4_K Q5_K".split(), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}


class _Parts(NamedTuple):
    codes: Array
    scales: Array
    offsets: Array | None = None


def _half(blocks: Array, at: int) -> Array:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view(np.float16).astype(np.float32)


def _fields(data: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes holds several runs of numbers, the first in the lowest bits."""
    runs = data.reshape(len(data), -1, run)
    result = np.empty((*runs.shape[:2], 8 // bits, run), np.uint8)
    for lane in range(8 // bits):
        np.right_shift(runs, lane * bits, out=result[:, :, lane])
    result &= (1 << bits) - 1
    return result.reshape(len(data), -1)


def _signed(codes: Array, middle: int) -> Array:
    return codes.view(np.int8) - np.int8(middle)


def _five_bits(data: Array) -> Array:
    return np.asarray(_fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) * 16)


def _q2_k(blocks: Array) -> _Parts:
    small = _fields(blocks[:, :16], 4, 16)
    scales, least = _half(blocks, 80) * small[:, :16], _half(blocks, 82) * small[:, 16:]
    return _Parts(_fields(blocks[:, 16:80], 2, 32), scales, -least)


def _q3_k(blocks: Array) -> _Parts:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) * 4
    small = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) * 16
    return _Parts(_signed(codes, 4), _half(blocks, 108) * _signed(small, 32))


def _with_six_bit_scales(blocks: Array, codes: Array) -> _Parts:
    """Eight bytes hold the first four scales and minimums, and the top bits of the last four."""
    first = blocks[:, 4:12]
    last = _fields(blocks[:, 12:16], 4, 4) | first >> 6 << 4
    scales, least = (np.hstack([first[:, at] & 63, last[:, at]]) for at in (np.s_[:4], np.s_[4:]))
    return _Parts(codes, _half(blocks, 0) * scales, -(_half(blocks, 2) * least))


def _q5_k(blocks: Array) -> _Parts:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) * 16
    return _with_six_bit_scales(blocks, codes)


def _q6_k(blocks: Array) -> _Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * 16
    return _Parts(_signed(codes, 32), _half(blocks, 208) * blocks[:, 192:208].view(np.int8))


def _iq4_xs(blocks: Array) -> _Parts:
    small = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) * 16
    codes = _NONLINEAR.take(_fields(blocks[:, 8:], 4, 16))
    return _Parts(codes, _half(blocks, 0) * _signed(small, 32))


def _mxfp4(blocks: Array) -> _Parts:
    """llama.cpp has no NaN scale, and no -0."""
    doubled = (2 * every_value(E2M1)).astype(np.int8).take(_fields(blocks[:, 1:], 4, 16))
    return _Parts(doubled, np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128))


def _nvfp4(blocks: Array) -> _Parts:
    doubled = (2 * every_value(E2M1)).astype(np.int8).take(_fields(blocks[:, 4:], 4, 8))
    return _Parts(doubled, np.nan_to_num(every_value(E4M3)).take(blocks[:, :4] & 127) / 2)


_DECODERS: dict[str, Callable[[Array], _Parts]] = {
    "Q4_0": lambda x: _Parts(_signed(_fields(x[:, 2:], 4, 16), 8), _half(x, 0)),
    "Q4_1": lambda x: _Parts(_fields(x[:, 4:], 4, 16), _half(x, 0), _half(x, 2)),
    "Q5_0": lambda x: _Parts(_signed(_five_bits(x[:, 2:]), 16), _half(x, 0)),
    "Q5_1": lambda x: _Parts(_five_bits(x[:, 4:]), _half(x, 0), _half(x, 2)),
    "Q8_0": lambda x: _Parts(x[:, 2:].view(np.int8), _half(x, 0)),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda x: _with_six_bit_scales(x, _fields(x[:, 16:], 4, 32)),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda x: _Parts(_NONLINEAR.take(_fields(x[:, 2:], 4, 16)), _half(x, 0)),
    "IQ4_XS": _iq4_xs,
    "TQ2_0": lambda x: _Parts(_signed(_fields(x[:, :64], 2, 32), 1), _half(x, 64)),
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
}


def require_decoder(kind: BlockType) -> None:
    if kind.name not in _DECODERS:
        packages.require(("gguf",), f"decoding GGUF's {kind.name}")
        _by_library(np.zeros((1, kind.nbytes), np.uint8), kind)


def _by_library(blocks: Array, kind: BlockType) -> Array:
    import gguf

    try:
        return np.asarray(gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[kind.name]))
    except (KeyError, NotImplementedError):
        message = f"neither dltypes nor the installed gguf decodes GGUF's {kind.name}"
        raise FileError(message, "upgrade gguf, or take a file of another type") from None


class Run:
    """Some blocks in a row. `start` is the flat index of their first element."""

    def __init__(self, source: Blocks, first: int, count: int) -> None:
        self._source, self._kind, self._first, self._count = source, source.type, first, count
        self.start = first * source.type.elements

    def values(self, target: DType) -> Array:
        """Flat. They are exact, unless the target is float32 and they are rounded to it."""
        return self._decoded(self._blocks(), target)

    def looked_up(self, target: DType) -> None:
        """Its blocks are too small for a table."""

    def scales(self) -> Array:
        return self._halves(0)

    def offsets(self) -> Array | None:
        return self._halves(1) if len(_HALVES.get(self._kind.name, ())) > 1 else None

    def varies_in(self, blocks: Array) -> bool:
        """Whether some marked block would have different values, at a scale of 1."""
        chosen, (first, *others) = self._blocks()[blocks.ravel()], _HALVES[self._kind.name]
        for at, value in ((first, 1), *((at, 0) for at in others)):
            chosen[:, at : at + 2] = np.array([value], np.float16).view(np.uint8)
        if self._kind.name not in _DECODERS:
            return False
        return bool(np.ptp(self._decoded(chosen, FLOAT32).reshape(len(chosen), -1), axis=1).any())

    def _halves(self, which: int) -> Array:
        if self._kind.name not in _HALVES:
            return np.zeros((0, 1), np.float32)
        return _half(self._blocks(), _HALVES[self._kind.name][which])

    def _blocks(self) -> Array:
        size = self._kind.nbytes
        data = self._source.stored.read(self._first * size, self._count * size)
        return np.frombuffer(data, np.uint8).reshape(-1, size)

    def _decoded(self, blocks: Array, target: DType) -> Array:
        with np.errstate(all="ignore"):
            if self._kind.name not in _DECODERS:
                return _by_library(blocks, self._kind).ravel()
            codes, scales, offsets = _DECODERS[self._kind.name](blocks)
            # A product of few bits is exact in float32, unless it is beyond its range.
            is_exact = (
                offsets is None and self._kind.name not in ("Q6_K", "IQ4_XS") and target.bits != 64
            )
            is_narrow = (is_exact or target is FLOAT32) and not np.abs(scales).max() > 2.0**120
            x: Array = codes.astype(np.float32 if is_narrow else np.float64).reshape(
                *scales.shape, -1
            )
            x *= scales[..., None]
            if offsets is not None:
                x += offsets[..., None]
        return x.ravel()


def pieces(source: Blocks, elements: int) -> Iterator[Run]:
    count, step = source.stored.shape[0], max(1, elements // source.type.elements)
    for first in range(0, count, step):
        yield Run(source, first, min(step, count - first))
