"""A tensor of a TFLite graph: its type, and where its values and their scales are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import from_code, numbered
from dltypes.core.spec import Quantization, TensorSpec, tensor_spec
from dltypes.errors import SpecError
from dltypes.formats.blob import Blob
from dltypes.formats.flatbuffer import Table

DTYPE_CODES = numbered(
    """float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64
    resource variant uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2"""
)

_SHAPE, _TYPE, _BUFFER, _NAME, _QUANTIZATION, _IS_VARIABLE, _SPARSITY = range(7)
_SHAPE_SIGNATURE, _HAS_RANK, _EXTERNAL = 7, 8, 10
_SCALE, _ZERO_POINT, _DETAILS_TYPE, _DETAILS, _QUANTIZED_AXIS = range(2, 7)
_BLOCKWISE, _MULTI_AXIS = 2, 3
_INDEX_CODES = {1: "i", 2: "H", 3: "B"}


class Blocks(NamedTuple):
    """The indices of the tensors that hold the scales and the zero points; -1 for none.

    Each run of `size` elements along the last axis has a scale. `axes` are those along which the
    scales vary, where the file names them.
    """

    scales: int
    zero_points: int
    size: int
    axes: Sequence[int]


class Level(NamedTuple):
    """One level of a sparse tensor. It has a `size` if it is dense, and is CSR otherwise."""

    size: int | None
    segments: Sequence[int]
    indices: Sequence[int]


class Sparsity(NamedTuple):
    order: Sequence[int]
    blocked_axes: Sequence[int]
    levels: Sequence[Level]


def states_rank(table: Table) -> bool:
    return bool(table.integer(_HAS_RANK, "B"))


@dataclass(frozen=True, eq=False)
class Tensor:
    _table: Table
    _buffers: Sequence[Blob]
    # Older converters did not write has_rank, and then an empty shape is a scalar.
    _are_ranks_stated: bool

    @cached_property
    def name(self) -> str:
        return self._table.text(_NAME)

    @cached_property
    def dtype(self) -> DType:
        return from_code(self._table.integer(_TYPE, "b"), DTYPE_CODES, "TFLite")

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """With 1 for a dynamic dim."""
        return tuple(self._table.numbers(_SHAPE, "i"))

    @cached_property
    def spec(self) -> TensorSpec:
        dims = self._table.numbers(_SHAPE_SIGNATURE, "i") or self.sizes
        is_ranked = dims or self.is_constant or states_rank(self._table)
        shape = [None if dim < 0 else dim for dim in dims]
        return tensor_spec(
            self.dtype,
            shape if is_ranked or not self._are_ranks_stated else None,
            quantization=self._quantization(len(dims)),
        )

    @property
    def storage(self) -> tuple[int, int]:
        """The same for tensors that share their values."""
        return self._table.integer(_BUFFER, "I"), self._table.integer(_EXTERNAL, "I")

    @cached_property
    def data(self) -> Blob | None:
        buffer = self.storage[0]
        return self._buffers[buffer] if buffer and self._buffers[buffer].size else None

    @property
    def is_constant(self) -> bool:
        return self.data is not None or bool(self.storage[1])

    @property
    def is_variable(self) -> bool:
        """Whether it is a recurrent op's state, which lasts from one call to the next."""
        return bool(self._table.integer(_IS_VARIABLE, "B"))

    @property
    def has_custom_quantization(self) -> bool:
        table = self._table.table(_QUANTIZATION)
        return bool(table and table.integer(_DETAILS_TYPE, "B") not in (0, _BLOCKWISE, _MULTI_AXIS))

    @cached_property
    def blocks(self) -> Blocks | None:
        table = self._table.table(_QUANTIZATION)
        kind = table.integer(_DETAILS_TYPE, "B") if table else 0
        if not table or kind not in (_BLOCKWISE, _MULTI_AXIS):
            return None
        if (details := table.table(_DETAILS)) is None:
            return None
        scales, zero_points, size = (details.integer(slot, "i") for slot in range(3))
        axes = details.numbers(3, "i") if kind == _MULTI_AXIS else ()
        return Blocks(scales, zero_points, size, axes)

    def sparsity(self) -> Sparsity | None:
        if (table := self._table.table(_SPARSITY)) is None:
            return None
        levels = [
            Level(None, _indices(level, 2), _indices(level, 4))
            if level.integer(0, "b")
            else Level(level.integer(1, "i"), (), ())
            for level in table.tables(2)
        ]
        return Sparsity(table.numbers(0, "i"), table.numbers(1, "i"), levels)

    def _quantization(self, rank: int) -> Quantization | None:
        table = self._table.table(_QUANTIZATION)
        if table is None or not (scale := table.numbers(_SCALE, "f")):
            return None
        # Some converters give a per-channel bias the axis of its weights.
        axis = min(table.integer(_QUANTIZED_AXIS, "i"), rank - 1) if len(scale) > 1 else None
        try:
            return Quantization(tuple(scale), tuple(table.numbers(_ZERO_POINT, "q")) or None, axis)
        except SpecError:  # A scale of 0 is how converters mark a tensor as not quantized.
            return None


def _indices(level: Table, slot: int) -> Sequence[int]:
    code, vector = _INDEX_CODES.get(level.integer(slot, "B")), level.table(slot + 1)
    return vector.numbers(0, code) if code and vector else ()
