"""What an adapter package provides: one module for each protocol that its framework can meet."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from dltypes.core.constraint import Constraint
from dltypes.core.device import Device
from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from dltypes.core.analysis import Analysis
    from dltypes.formats.checkpoint import Checkpoint
    from dltypes.formats.onnx_graph import Model
    from dltypes.promotion.calls import Hook, Observer

Array: TypeAlias = "NDArray[Any]"
Feeds: TypeAlias = "Mapping[str, Array]"


class DTypeAdapter(Protocol):
    """The module `dtypes`."""

    def to_native(self, dtype: DType) -> Any: ...

    def from_native(self, value: Any) -> DType | None:
        """None if the value is not one of the framework's dtypes."""


class TensorAdapter(Protocol):
    """The module `tensors`."""

    def spec_of(self, value: Any) -> TensorSpec | None:
        """The spec of a tensor, or of the framework's own kind of spec; None for anything else."""

    def devices(self) -> list[str]: ...


class Kernels(Protocol):
    """The module `kernels`: what casts are written in, besides Python's operators.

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
    """The module `exchange`. On the CPU the hub is a NumPy view; on a GPU it is DLPack.

    Where a function returns a reason, it made a copy that nothing else refers to, and says why.
    """

    NAME: str
    # Whether its tensors can be written to. None if each says so itself.
    IS_MUTABLE: bool | None
    KERNELS: Kernels | None
    DLPACK: frozenset[DType]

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


class MemoryFormats(Protocol):
    """The torch adapter's module `exchange`."""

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
    """The module `structures`."""

    # For each kind that `build` takes, the dtype of its indices.
    INDEX_DTYPES: Mapping[str, DType]

    def split(self, x: Any) -> Parts: ...

    def build(self, kind: str, shape: tuple[int, ...], values: Any, *indices: Any) -> Any: ...

    def how_to_densify(self, x: Any) -> str: ...

    def gather(self, x: Any, device: Device) -> Any:
        """A sharded tensor as a dense one, on that device or one that it can be moved from."""


class PromotionProbe(Protocol):
    """The module `probe`: the framework's real ops. It is used in a child process only."""

    def enter(self, mode: str, device: str) -> None:
        """Set the process to the mode, and to compute on the device."""

    def tensor(self, array: Array, weak: bool) -> Any: ...

    def function(self, op: str) -> Callable[..., Any]:
        """Of the operands alone. A sum also takes `axis`."""

    def run(self, op: str, operands: Sequence[Any], mixed: DType | None) -> tuple[Any, bool]:
        """The result, or something with its dtype, and whether it is weak."""

    def to_numpy(self, result: Any) -> Array: ...


class Watcher(Protocol):
    """The module `watching`: it tells the audit of each op that runs in this thread."""

    # The top-level packages whose code is not the user's.
    PACKAGES: Sequence[str]
    # The modules that only pass a user's call on to the op.
    PLUMBING: Sequence[str]

    def watching(self, observer: Observer) -> AbstractContextManager[Mapping[CodeType, Hook]]: ...

    def as_received(self, fn: Any, arguments: Any) -> Any:
        """The arguments as the body of `fn` would get them if it were not watched."""

    def values(self, x: Any, result: Any) -> Array | None:
        """Of an op's operand or result. None where they cannot be read. Axes that the op was
        mapped over come first."""


class SpecAdapter(Protocol):
    """The module `specs`. `mode` is the framework name as the caller gave it."""

    def spec_to_native(self, spec: TensorSpec, name: str | None, mode: str) -> Any: ...

    def inputs_to_native(self, signature: Signature, mode: str) -> Any: ...

    def limits_of(self, value: Any) -> Sequence[Constraint]:
        """The limits that the framework's own spec puts on its symbols."""


class DynamicShapesReader(Protocol):
    """The torch adapter's module `specs`: torch keeps dynamic dims apart from the tensors."""

    def with_dynamic_shapes(self, examples: Signature, dynamic_shapes: Any) -> Signature: ...


@dataclass(frozen=True)
class Tracing:
    """How to call a live model that has no signature until it is traced."""

    # What the caller said of the inputs in specs, and of their sizes in `require`.
    declared: Signature | None = None
    require: tuple[Constraint, ...] = ()
    # Tensors, as the caller nested them.
    examples: Any = None
    dynamic_shapes: Any = None
    # The first batch of real data, by dotted input name.
    batch: Feeds | None = None
    # Of a JAX function: its first argument, which becomes the model's weights.
    params: Any = None
    # Which of a model's several signatures.
    name: str | None = None


class Runnable(Protocol):
    """A model that others are compared with. Tensors go in and out as NumPy arrays."""

    def samples(self) -> Feeds:
        """The inputs that it was traced with, if they were real."""

    def index_limits(self) -> Mapping[str, int]:
        """For each input whose values index a table, the number of rows."""

    def sorts_unstably(self) -> bool:
        """Whether it may return indices that depend on the order of equal values."""

    def run(self, feeds: Feeds, /) -> list[Array]:
        """The outputs in signature order. Raises RunError."""


class SourceModel(Runnable, Protocol):
    """A model that is ready to be run and exported."""

    signature: Signature
    findings: Sequence[Finding]
    # Whether `run` calls the model's own code, which is not bound by what tracing assumed.
    is_eager: bool

    def export_onnx(self) -> Any:
        """An `onnx_ir.Model` with inputs and outputs in signature order. Raises RunError."""


class ModelAdapter(Protocol):
    """The module `models`."""

    def signatures(self, model: Any, tracing: Tracing) -> list[Signature] | None:
        """None if the value is not one of the framework's models."""


class SourceAdapter(Protocol):
    """The module `sources`, in a framework that models can be converted from."""

    def to_numpy(self, value: Any) -> Array: ...

    def open_file(self, path: Path, trust: bool) -> AbstractContextManager[SourceModel]:
        """Called in a worker process, after the file was screened."""

    def open_live(self, model: Any, tracing: Tracing) -> AbstractContextManager[SourceModel]: ...


class StateDictFiles(Protocol):
    """The torch adapter's module `state_dicts`."""

    def read(self, path: Path) -> Checkpoint: ...

    def write(
        self, checkpoint: Checkpoint, scratch: Path, starts: Mapping[str, int], path: Path
    ) -> None: ...


class HubWriter(Protocol):
    """The ONNX adapter's module `writing`."""

    def conform(self, model: Any, signature: Signature) -> list[Finding]: ...

    def save(self, model: Any, path: Path, limits: Sequence[str], weights_name: str) -> None: ...

    def load(self, path: Path) -> Any: ...


class HubRestating(Protocol):
    """The ONNX adapter's module `restating`. A source is a path or a live model."""

    def write_as_it_is(self, source: Any, path: Path) -> None: ...

    def write_restated(
        self,
        source: Any,
        signature: Signature,
        limits: Sequence[str],
        path: Path,
        weights_name: str,
    ) -> None:
        """With the signature's input and output shapes. A bare symbol gets its stored text."""


class HubModels(Protocol):
    """The ONNX adapter's module `models`."""

    def outline(self, model: Any) -> bytes | None:
        """A live model as a file, without the bytes of large weights. None for a session."""


class HubInference(Protocol):
    """The ONNX adapter's package `infer`."""

    def analyse(
        self, model: Model, signature: Signature, domain: Sequence[Constraint]
    ) -> Analysis: ...


class Run(NamedTuple):
    error: str | None
    shapes: Mapping[str, tuple[int, ...]]


class HubTrials(Protocol):
    """The ONNX adapter's module `trials`."""

    def load(
        self, model: bytes, folder: Path | None, weights: Mapping[str, TensorSpec]
    ) -> str | None: ...

    def run(self, inputs: Mapping[str, TensorSpec]) -> Run: ...


class HubRuntime(Protocol):
    """The ONNX adapter's module `runtime`."""

    def run_file(self, path: Path, feeds: Feeds, is_random: bool = False) -> list[Array]: ...
