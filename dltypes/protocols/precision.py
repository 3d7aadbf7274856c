"""What passes between a change of precision and a runtime's own quantizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from dltypes.core.finding import Finding
from dltypes.core.precision import Precision
from dltypes.protocols.tensors import Array, Feeds

Progress = Callable[[str], object]


class Batch(Protocol):
    """A few samples, which are read when they are needed."""

    @property
    def label(self) -> str: ...

    @property
    def count(self) -> int: ...

    def load(self) -> Feeds: ...


class Measured(NamedTuple):
    findings: Sequence[Finding]
    precision: Precision | None = None


class Blocks(NamedTuple):
    """A matrix as `(codes - zeros) * scales`, by column, by block of rows and by row in it."""

    codes: Array
    scales: Array
    zeros: Array


class BlockQuantizers(Protocol):
    """Each takes a float32 matrix whose rows are a whole number of blocks of `size`."""

    def round_to_nearest(self, matrix: Array, bits: int, size: int) -> Blocks: ...

    def k_quant(self, matrix: Array, bits: int, size: int) -> Blocks: ...

    def gptq(self, matrix: Array, bits: int, size: int, hessian: Array) -> Blocks: ...
