"""What a framework supplies so that ONNX graphs can run in it: its adapter's module `primitives`.

A size is an int, or the framework's own symbolic integer with `+`, `-`, `*`, `//` and `%`. Axes are
never negative, and the operands of one call have one dtype unless it says otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias

from dltypes.core.dtype import DType
from dltypes.protocols import Array

Size: TypeAlias = Any
Flat: TypeAlias = list[Any]
Branch: TypeAlias = Callable[[Flat], Flat]
# From the state, an item of each sequence and what is captured, to the new state and the results.
Step: TypeAlias = Callable[[Flat, Flat, Flat], tuple[Flat, Flat]]


class Unsupported(Exception):
    """What a node asks for and the lowering cannot do, as a clause."""


class Primitives(Protocol):
    # Its own kernels for compound ops. One returns None for arguments that it does not take.
    # `require(x, holds, fault)` is for a framework whose ops do not fail on an index out of range
    # or a division by 0. It gives `x`, and makes the run fail unless all of `holds` is true.
    fused: dict[str, Callable[..., Any]]
    # Whether its convolutions and pools take NHWC images and HWIO kernels, and not ONNX's layout.
    is_channels_last: bool
    # Whether `conv` takes three spatial dims. Only a target with the channels last may lack that.
    convolves_volumes: bool
    # Whether `matmul` and `einsum` take integers. If not, they must take float64.
    multiplies_integers: bool

    def is_at_least(self, a: Size, b: Size) -> bool:
        """Tell whether that is certain."""

    def smaller(self, a: Size, b: Size) -> Size: ...

    def larger(self, a: Size, b: Size) -> Size: ...

    def constant(self, array: Array, dtype: DType) -> Any: ...

    def from_size(self, size: Size, dtype: DType) -> Any:
        """Make a 0-d tensor."""

    def is_traced(self, x: Any) -> bool: ...

    def read(self, x: Any) -> Array | None:
        """Return the elements, or None under tracing."""

    def sizes_in(self, x: Any) -> list[Size] | None:
        """Return the elements of a traced integer vector, if shapes may depend on them."""

    def shape(self, x: Any) -> tuple[Size, ...]: ...

    def dtype(self, x: Any) -> DType: ...

    def refine(self, x: Any, dims: Sequence[int | None]) -> None:
        """Learn of sizes that are known to be fixed."""

    def unary(self, x: Any, name: str) -> Any: ...

    def binary(self, a: Any, b: Any, name: str) -> Any:
        """Broadcasts. `divide` is for floats, and `floor_divide` and `remainder` are Python's."""

    def where(self, condition: Any, a: Any, b: Any) -> Any: ...

    def cast(self, x: Any, dtype: DType) -> Any:
        """A dtype under 8 bits is cast only from and to its carrier."""

    def view(self, x: Any, dtype: DType) -> Any: ...

    def reshape(self, x: Any, shape: Sequence[Size]) -> Any: ...

    def broadcast(self, x: Any, shape: Sequence[Size]) -> Any: ...

    def transpose(self, x: Any, order: Sequence[int]) -> Any: ...

    def concat(self, *parts: Any, axis: int) -> Any: ...

    def slice(self, x: Any, axis: int, start: Size, stop: Size, step: int) -> Any:
        """The bounds are in order and inside the axis, and the step is positive."""

    def flip(self, x: Any, axis: int) -> Any: ...

    def pad(self, x: Any, widths: Sequence[tuple[Size, Size]], value: float) -> Any: ...

    def take(self, x: Any, indices: Any, axis: int) -> Any:
        """An index outside the axis fails, unless the framework supplies `require`."""

    def scatter(self, x: Any, rows: Any, updates: Any, how: str) -> Any:
        """Return `x` with those rows changed: `how` is `none`, `add`, `mul`, `max` or `min`."""

    def arange(self, count: Size) -> Any:
        """Count from 0 in int64."""

    def nonzero(self, x: Any) -> Any:
        """Return the true places of a bool vector."""

    def reduce(self, x: Any, name: str, axes: Sequence[int]) -> Any:
        """`sum`, `prod`, `max`, `min`, or `mean` of floats. The axes and the dtype are kept."""

    def argmax(self, x: Any, axis: int) -> Any:
        """Return the place of the first maximum, as int64. The axis is dropped."""

    def accumulate(self, x: Any, name: str, axis: int) -> Any: ...

    def top_indices(self, x: Any, count: Size) -> Any:
        """Rank along the last axis. Of equal elements, the earlier comes first."""

    def matmul(self, a: Any, b: Any) -> Any:
        """Each has two dims or more."""

    def einsum(self, *operands: Any, equation: str) -> Any:
        """The equation has an arrow, and no spaces."""

    def conv(
        self,
        x: Any,
        weights: Any,
        *bias: Any,
        strides: Sequence[int],
        pads: Sequence[int],
        dilations: Sequence[int],
        groups: int,
    ) -> Any:
        """In 1 to 3 dims, padded equally on both sides."""

    def random(self, name: str, shape: Sequence[Size], dtype: DType) -> Any:
        """`normal` or `uniform`, with the standard parameters."""

    # Each of the functions that follow also takes the `captured` tensors and sizes.

    def cond(self, condition: Any, branches: Sequence[Branch], captured: Flat) -> Flat:
        """The first branch is for true."""

    def scan(self, body: Step, state: Flat, sequences: Flat, captured: Flat) -> tuple[Flat, Flat]:
        """Return the last state, and each step's results stacked along the first axis."""

    def loop(self, body: Callable[[Flat, Flat], Flat], state: Flat, captured: Flat) -> Flat:
        """Loop while the first of the state is true."""


target: ContextVar[Primitives] = ContextVar("target")
