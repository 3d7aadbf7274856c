"""What an adapter provides for dtypes and tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from dltypes.core.device import Device
from dltypes.core.dtype import DType
from dltypes.core.spec import TensorSpec

if TYPE_CHECKING:
    from numpy.typing import NDArray


Array: TypeAlias = "NDArray[Any]"
Feeds: TypeAlias = "Mapping[str, Array]"


class DTypeAdapter(Protocol):
    def to_native(self, dtype: DType) -> Any: ...

    def from_native(self, value: Any) -> DType | None:
        """None if the value is not one of the framework's dtypes."""


class TensorAdapter(Protocol):
    def spec_of(self, value: Any) -> TensorSpec | None:
        """The spec of a tensor, or of the framework's own kind of spec; None for anything else."""

    def devices(self) -> list[str]: ...


class Kernels(Protocol):
    """What casts are written in, besides Python's operators.

    All of it runs on the tensor's own device. An operand may be a Python number.
    """

    # The 16-bit types to which its own cast takes a float64 without rounding to float32 first.
    DIRECT_FROM_FLOAT64: frozenset[DType]
    # Whether its compiler may drop a rounding whose result is widened again.
    SKIPS_ROUNDING: bool

    def has(self, dtype: DType) -> bool: ...

    def can_view(self, dtype: DType) -> bool: ...

    def flushes(self, source: DType, target: DType) -> bool:
        """Whether its own cast may turn a subnormal that the target holds into zero."""

    def is_readable(self, x: Any) -> bool:
        """False under tracing. What follows `truth` below needs it to be true."""

    def computing_on(self, x: Any) -> AbstractContextManager[Any]:
        """Gives `x` as a plain tensor. Inside, results of a readable tensor are readable."""

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compile, if that pays, a function of the kernels, a hashable value, and tensors."""

    def cast(self, x: Any, dtype: DType) -> Any: ...

    def view(self, x: Any, dtype: DType) -> Any: ...

    def detach(self, x: Any) -> Any: ...

    def copy(self, x: Any) -> Any: ...

    def with_gradient(self, x: Any, result: Any, limit: float) -> Any:
        """`result`, with the gradient of casting `x` after clamping finite sizes to `limit`."""

    def where(self, condition: Any, a: Any, b: Any) -> Any: ...

    def left(self, x: Any, bits: Any) -> Any: ...

    def right(self, x: Any, bits: Any) -> Any:
        """An arithmetic shift."""

    def clip(self, x: Any, low: int, high: int) -> Any: ...

    def parts(self, x: Any) -> tuple[Any, Any]: ...

    def complex_of(self, real: Any, imaginary: Any = None) -> Any: ...

    def any_of(self, mask: Any) -> Any: ...

    def count(self, mask: Any) -> Any: ...

    def first(self, mask: Any) -> Any:
        """The flat index of the first true element."""

    def largest(self, x: Any) -> Any: ...

    def truth(self, scalar: Any) -> bool: ...

    def pieces(self, x: Any) -> Iterable[Any]:
        """The elements in C order, in at least one piece, small enough to bound temporaries."""

    def join(self, pieces: Iterator[Any], like: Any) -> Any: ...

    def anywhere(self, predicate: Callable[..., Any], dtype: DType, *tensors: Any) -> bool:
        """Whether an elementwise function of the kernels, `dtype` and the tensors is ever true."""

    def element(self, x: Any, index: tuple[int, ...]) -> Any:
        """As a NumPy scalar."""

    def all_finite(self, x: Any) -> bool:
        """It may also be false where all are."""

    def is_between(self, x: Any, low: float, high: float) -> bool:
        """Compared exactly. False if there is a NaN."""


# A tensor's structure, its dtype, and its device. There is no device if it is sharded or traced.
Description: TypeAlias = tuple[str, DType, Device | None]


class ExchangeAdapter(Protocol):
    """Tensors pass through a NumPy view on the CPU, and through DLPack on a GPU.

    Where a function returns a reason, it made a copy that nothing else refers to, and says why.
    """

    NAME: str
    DLPACK: frozenset[DType]

    @property
    def IS_MUTABLE(self) -> bool | None:
        """Whether its tensors can be written to. None if each says so itself."""

    @property
    def KERNELS(self) -> Kernels | None: ...

    def describe(self, value: Any) -> Description | None:
        """The structure is `dense`, `quantized`, `sharded`, or one that `structures` splits."""

    def identity(self, x: Any) -> Hashable:
        """Equal for tensors that are tied."""

    def require(self, dtype: DType) -> None:
        """Refuse a dtype that its tensors cannot have."""

    def in_mode(self, mode: str) -> AbstractContextManager[Any]: ...

    def read_device(self, value: Any) -> Device | None: ...

    def find(self, wanted: Device) -> Device:
        """The present device that is meant, or an error."""

    def to_host(self, x: Any, dtype: DType) -> tuple[Array, str | None]:
        """For a tensor on the CPU. The view is read-only if the tensor is immutable."""

    def obstacle(self, array: Array, dtype: DType) -> str | None:
        """Why `from_host` cannot share the array's memory, if it cannot."""

    def from_host(self, array: Array, dtype: DType, device: Device | None) -> Any:
        """On a CPU. The array has no obstacle, or it is an aligned copy."""

    def capsule(self, x: Any, stream: int | None) -> Any:
        """For DLPack. The values are ready for work on `stream`; with None, for any work."""

    def compact(self, x: Any) -> tuple[Any, str | None]:
        """As every DLPack consumer needs it: detached, in C order, aligned, with no lazy bits."""

    def from_dlpack(self, producer: Any, dtype: DType) -> Any: ...

    def synchronize(self, x: Any) -> None: ...

    def move(self, x: Any, device: Device, non_blocking: bool) -> Any: ...

    def copy(self, x: Any, dtype: DType) -> Any: ...

    def cast_natively(self, x: Any, dtype: DType) -> Any:
        """None if the framework has no such cast."""

    def with_plain_dtype(self, x: Any, dtype: DType) -> tuple[Any, str | None]:
        """Without a weak or byte-swapped form of its dtype, and why if that takes a copy."""


class MemoryFormats(Protocol):
    def in_memory_format(self, x: Any, memory_format: Any, strict: bool) -> Any:
        """Unless `strict`, a tensor of a rank that the format is not for stays as it is."""


class Parts(NamedTuple):
    """A structured tensor as dense ones. Other frameworks can take these kinds:

    - `coo`: one `[count, rank]` tensor of indices, in C order, in bounds and with no duplicates;
    - `csr`: of a matrix, where each row starts, and the columns;
    - `ragged`: along axis 1 alone, where each row starts. The shape is not used.
    """

    kind: str
    shape: tuple[int, ...]
    values: Any
    indices: tuple[Any, ...]
    # The same kind of tensor in the same framework, from other values and indices.
    rebuild: Callable[..., Any]


class StructureAdapter(Protocol):
    # For each kind that `build` takes, the dtype of its indices.
    INDEX_DTYPES: Mapping[str, DType]

    def split(self, x: Any) -> Parts: ...

    def build(self, kind: str, shape: tuple[int, ...], values: Any, *indices: Any) -> Any: ...

    def how_to_densify(self, x: Any) -> str: ...


class ShardedTensors(Protocol):
    def gather(self, x: Any, device: Device) -> Any:
        """A sharded tensor as a dense one, on that device or one that it can be moved from."""
