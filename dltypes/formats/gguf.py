"""GGUF files, as llama.cpp writes them: their metadata, and where each tensor's blocks are."""

from __future__ import annotations

import itertools
import math
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dltypes.core.dtype import DTYPES, DType
from dltypes.core.ports import Port
from dltypes.core.scheme import Scheme
from dltypes.core.signature import Signature
from dltypes.core.spec import tensor_spec
from dltypes.errors import FileError, excerpt
from dltypes.formats.blob import Blob, damaged, open_blob, stored_shape
from dltypes.formats.checkpoint import Checkpoint, Weight, weight_in
from dltypes.formats.safetensors import weights_signature
from dltypes.formats.side_files import side_file

MAX_HEADER, MAX_ENTRIES = 256 << 20, 1 << 20
_CHUNK, _ALIGNMENT, _MAX_RANK, _MAX_NESTING = 1 << 20, 32, 4, 8
_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_PLAIN = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64"}
_PLAIN |= {28: "float64", 30: "bfloat16"}
# These describe the stored blocks, and not the model.
_OF_THE_FILE = ("general.alignment", "general.file_type", "general.quantization_version", "split.")
_SPLIT = re.compile(r"(.*-)\d{5}(-of-(\d{5})\.gguf)")


class BlockType(NamedTuple):
    """`elements` in `nbytes`. Each run of `group` of them has a scale."""

    name: str
    elements: int
    nbytes: int
    dtype: DType
    group: int
    features: frozenset[str]

    @property
    def scale_dtype(self) -> DType:
        others = {"MXFP4": "float8_e8m0fnu", "NVFP4": "float8_e4m3fn", "Q8_K": "float32"}
        return DTYPES[others.get(self.name, "float16")]


_TYPES = """
     2 Q4_0     32  18 int4           32
     3 Q4_1     32  20 uint4          32 offsets
     6 Q5_0     32  22 int5           32
     7 Q5_1     32  24 uint5          32 offsets
     8 Q8_0     32  34 int8           32
    10 Q2_K    256  84 uint2          16 offsets quantized_scales
    11 Q3_K    256 110 int3           16 quantized_scales
    12 Q4_K    256 144 uint4          32 offsets quantized_scales
    13 Q5_K    256 176 uint5          32 offsets quantized_scales
    14 Q6_K    256 210 int6           16 quantized_scales
    15 Q8_K    256 292 int8          256
    16 IQ2_XXS 256  66 uint2          32 codebook quantized_scales
    17 IQ2_XS  256  74 uint2          16 codebook quantized_scales
    18 IQ3_XXS 256  98 uint3          32 codebook quantized_scales
    19 IQ1_S   256  50 uint1          32 codebook quantized_scales
    20 IQ4_NL   32  18 uint4          32 codebook
    21 IQ3_S   256 110 uint3          32 codebook quantized_scales
    22 IQ2_S   256  82 uint2          16 codebook quantized_scales
    23 IQ4_XS  256 136 uint4          32 codebook quantized_scales
    29 IQ1_M   256  56 uint1          16 codebook quantized_scales
    34 TQ1_0   256  54 int2          256
    35 TQ2_0   256  66 int2          256
    39 MXFP4    32  17 float4_e2m1fn  32
    40 NVFP4    64  36 float4_e2m1fn  16
    41 Q1_0    128  18 int1          128
"""
BLOCK_TYPES = {
    int(code): BlockType(name, int(count), int(size), DTYPES[dtype], int(group), frozenset(rest))
    for code, name, count, size, dtype, group, *rest in map(str.split, _TYPES.strip().splitlines())
}


@dataclass(frozen=True)
class Blocks:
    """A quantized tensor, whose scales lie among its codes. `stored` has its bytes."""

    name: str
    type: BlockType
    shape: tuple[int, ...]
    stored: Weight

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def tensors(self) -> list[Weight]:
        return [self.stored]

    @property
    def scheme(self) -> Scheme:
        kind, stored = self.type, self.stored
        names, block = (stored.name,), (1, kind.group)
        return Scheme(kind.name, block, kind.scale_dtype, kind.features, names, stored.nbytes)


def read(path: Path) -> list[Signature]:
    with open_gguf(path) as (checkpoint, quantized):
        specs = {w.name: tensor_spec(w.dtype, w.shape) for w in checkpoint.weights}
        specs |= {q.name: tensor_spec(q.dtype, q.shape, scheme=q.scheme) for q in quantized}
    return [weights_signature((Port((name,), spec) for name, spec in specs.items()), "gguf")]


def parts_of(path: Path) -> list[Path]:
    """A large model is split over several files, which are numbered."""
    if (found := _SPLIT.fullmatch(path.name)) is None:
        return [path]
    names = (f"{found[1]}{number:05}{found[2]}" for number in range(1, int(found[3]) + 1))
    return [side_file(path, name) for name in names]


@contextmanager
def open_gguf(path: Path) -> Iterator[tuple[Checkpoint, list[Blocks]]]:
    """In the checkpoint, a quantized tensor is its bytes. Arrays in the metadata are skipped."""
    weights, quantized, metadata = [], [], dict[str, Any]()
    with ExitStack() as files:
        for shard, part in enumerate(parts := parts_of(path)):
            header = _Header(files.enter_context(open_blob(part)))
            if header.metadata.get("split.count", 0) not in (0, len(parts)):
                hint = "give its parts their own names, which end like -00001-of-00002.gguf"
                raise FileError("it is one part of a split model", hint)
            metadata = header.metadata | metadata
            for tensor, blocks in header.tensors(shard):
                weights.append(tensor)
                quantized += [blocks] if blocks else []
        if len({weight.name for weight in weights}) < len(weights):
            raise damaged("two tensors have one name")
        kept = {key: value for key, value in metadata.items() if not key.startswith(_OF_THE_FILE)}
        texts = {key: str(value) for key, value in kept.items() if value is not None}
        arrays = [key for key in kept if key not in texts]
        yield Checkpoint(weights, metadata=texts, skipped=arrays), quantized


class _Header:
    def __init__(self, blob: Blob) -> None:
        self._blob, self._data, self._at = blob, bytearray(), 0
        mark, version = self._numbers("4sI")
        if mark != b"GGUF":
            raise damaged("it lacks the GGUF mark, so it is damaged or in another format")
        if version not in (2, 3):
            kind = "big-endian" if version >> 24 in (2, 3) else f"of version {version}"
            raise FileError(f"it is {kind}", "dltypes reads little-endian files of version 2 and 3")
        tensors, entries = self._numbers("QQ")
        if max(tensors, entries) > MAX_ENTRIES:
            raise damaged(
                f"it claims {max(tensors, entries):,} entries, and the limit is {MAX_ENTRIES:,}"
            )
        self.metadata = {self._text(): self._value(*self._numbers("I")) for _ in range(entries)}
        self._tensors = [self._tensor() for _ in range(tensors)]

    def tensors(self, shard: int) -> Iterator[tuple[Weight, Blocks | None]]:
        alignment = self.metadata.get("general.alignment", _ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
            raise damaged("its alignment is no power of two")
        start, spans = -(-self._at // alignment) * alignment, []
        for name, shape, code, offset in self._tensors:
            if code in _PLAIN:
                dtype, stored = DTYPES[_PLAIN[code]], shape
            elif code not in BLOCK_TYPES:
                raise FileError(f"`{excerpt(name)}` has the unknown type {code}", "upgrade dltypes")
            elif not shape or shape[-1] % (kind := BLOCK_TYPES[code]).elements:
                raise damaged(f"the rows of `{excerpt(name)}` do not divide into its blocks")
            else:
                dtype, stored = DTYPES["uint8"], (math.prod(shape) // kind.elements, kind.nbytes)
            data = self._blob.slice(start + offset, dtype.nbytes(stored))
            spans.append((offset, offset + data.size))
            tensor = weight_in(data, name, dtype, stored, shard)
            yield tensor, None if code in _PLAIN else Blocks(name, BLOCK_TYPES[code], shape, tensor)
        spans.sort()
        if any(end > later for (_, end), (later, _) in itertools.pairwise(spans)):
            raise damaged("two of its tensors overlap")

    def _tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        name, (rank,) = self._text(), self._numbers("I")
        if rank > _MAX_RANK:
            raise damaged(f"`{excerpt(name)}` has {rank:,} dims, and the limit is {_MAX_RANK}")
        *dims, code, offset = self._numbers(f"{rank}QIQ")
        return name, stored_shape(dims[::-1], f"`{excerpt(name)}`"), code, offset

    def _value(self, kind: int, depth: int = 0) -> Any:
        """None for an array, which is passed over."""
        if kind in _NUMBERS:
            return self._numbers(_NUMBERS[kind])[0]
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY or depth > _MAX_NESTING:
            raise damaged("its metadata has a value of no known type")
        kind, count = self._numbers("IQ")
        if kind in _NUMBERS:
            self._pass(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
            return None
        self._require(8 * count)  # So that a false count is refused at once.
        for _ in range(count):
            if kind == _STRING:  # A vocabulary has many, and none is needed.
                start = self._pass(8)
                self._pass(int.from_bytes(self._data[start : start + 8], "little"))
            else:
                self._value(kind, depth + 1)
        return None

    def _text(self) -> str:
        start = self._pass(*self._numbers("Q"))
        return self._data[start : self._at].decode("utf-8", "backslashreplace")

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        start = self._pass(struct.calcsize(f"<{layout}"))
        return struct.unpack_from(f"<{layout}", self._data, start)

    def _pass(self, size: int) -> int:
        """Returns where the bytes start."""
        if self._at + size > len(self._data):
            self._require(size)
            self._data += self._blob.peek(
                len(self._data), self._at + size - len(self._data) + _CHUNK
            )
        self._at += size
        return self._at - size

    def _require(self, size: int) -> None:
        self._blob.require(self._at, size)
        if self._at + size > MAX_HEADER:
            raise damaged(f"its header has over {MAX_HEADER >> 20} MiB, which is the limit")
