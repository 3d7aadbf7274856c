"""What an adapter provides for signatures, and for models as sources and targets."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from dltypes.core.device import Device
from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.core.ports import Ports
from dltypes.core.signature import Signature
from dltypes.core.spec import TensorSpec
from dltypes.protocols.tensors import Array, Feeds
from dltypes.symbolic.constraint import Constraint

if TYPE_CHECKING:
    from dltypes.formats.checkpoint import Checkpoint
    from dltypes.protocols.precision import Measured


class SpecAdapter(Protocol):
    """`mode` is the framework name as the caller gave it."""

    def spec_to_native(self, spec: TensorSpec, name: str | None, mode: str) -> Any: ...

    def inputs_to_native(self, signature: Signature, mode: str) -> Any: ...


class SpecLimits(Protocol):
    def limits_of(self, value: Any) -> Sequence[Constraint]:
        """The limits that the framework's own spec puts on its symbols."""


class DynamicShapesReader(Protocol):
    """torch keeps dynamic dims apart from the tensors."""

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
    # The arguments that are no tensors.
    kwargs: Mapping[str, Any] | None = None
    # Of a Hugging Face model: its task, and whether pictures and audio get its processor's size.
    task: str | None = None
    usual_sizes: bool = False
    # Whether `declared` is from the model's annotations. Its notes then say what was chosen.
    is_annotated: bool = False


class Step(NamedTuple):
    """One call. `expected` is its first output, where the source has its own way to get that."""

    feeds: Feeds
    expected: Array | None


class Usage(NamedTuple):
    """Calls in a row. `carried` names, for some inputs, the output of the call before."""

    name: str
    steps: Sequence[Step]
    carried: Mapping[str, str]


class Runnable(Protocol):
    """A model that others are compared with. Tensors go in and out as NumPy arrays.

    A subclass needs only `run`.
    """

    def samples(self) -> Feeds:
        """The inputs that it was traced with, if they were real."""
        return {}

    def index_limits(self) -> Mapping[str, int]:
        """For each input whose values index a table, the number of rows."""
        return {}

    def sorts_unstably(self) -> bool:
        """Whether it may return indices that depend on the order of equal values."""
        return False

    def states(self) -> Feeds:
        """Real values of the inputs that only the model itself makes, such as a KV cache."""
        return {}

    def usages(self) -> Sequence[Usage]:
        """How it is really called, where that is known. Raises RunError."""
        return ()

    def run(self, feeds: Feeds, /) -> list[Array]:
        """The outputs in signature order. Raises RunError."""

    def run_exactly(self, feeds: Feeds, /) -> list[Array] | None:
        """The same with less rounding, as in float64, if the framework can. Raises RunError."""
        return None

    def leeway(self, feeds: Feeds, outputs: Sequence[Array], /) -> Sequence[float] | None:
        """How far each output may be off, where its runtime's own kernels disagree."""
        return None

    def tensors(self, feeds: Feeds, /) -> Feeds:
        """What it computes on the way, under the exported graph's names. Raises RunError."""
        return {}


class SourceModel(Runnable, Protocol):
    """A model that is ready to be run and exported."""

    @property
    def signature(self) -> Signature: ...

    @property
    def findings(self) -> Sequence[Finding]: ...

    # Whether `run` calls the model's own code, which is not bound by what tracing assumed.
    is_eager: bool

    def export_onnx(self) -> Any:
        """An `onnx_ir.Model` with inputs and outputs in signature order. Raises RunError."""


class PretrainedSource(SourceModel, Protocol):
    """One graph of a Hugging Face model."""

    def has_doubtful_dims(self) -> bool:
        """Whether `usual_sizes` would fix some."""

    def prompt(self) -> Signature | None:
        """For a decoder, the inputs from which the others follow. Only the first is needed."""

    def step_from(self, prompt: Feeds, is_first: bool, /) -> Feeds:
        """All the inputs of a first step, or of a later one with its cache."""


class PretrainedModels(Protocol):
    """Models that say themselves what they take. A source is a folder or a live model."""

    def is_model(self, model: Any) -> bool: ...

    def graphs(self, source: Any, trust: bool, tracing: Tracing) -> list[Tracing]:
        """How to trace each graph that it becomes, under the name of that graph's file."""

    def save_config(self, model: Any, folder: Path) -> Path | None:
        """Write a live model's config. Returns the folder that it was loaded from, if any."""


def fixed_size(signature: Signature, cause: str) -> Finding:
    name, spec = next(iter(signature.inputs.items()))
    message = f"`{name}` is fixed at {spec}, since its size cannot be left free: {cause}"
    return Finding("fixed-size", message, "for another size, pass --input")


class ModelAdapter(Protocol):
    def signatures(self, model: Any, tracing: Tracing) -> list[Signature] | None:
        """None if the value is not one of the framework's models."""


class Trials(Protocol):
    def trying(
        self, model: Any, tracing: Tracing
    ) -> AbstractContextManager[Callable[[Ports], str | None]]:
        """Gives a function of exact input types: why the live model refuses them, or None."""


class SourceAdapter(Protocol):
    """A framework that models can be converted from."""

    def to_numpy(self, value: Any) -> Array: ...

    def open_file(
        self, path: Path, trust: bool, tracing: Tracing
    ) -> AbstractContextManager[SourceModel]:
        """Called in a worker process."""

    def open_live(self, model: Any, tracing: Tracing) -> AbstractContextManager[SourceModel]: ...


class StateDictFiles(Protocol):
    """The files that `torch.save` writes."""

    def read(self, path: Path, key: str | None) -> Checkpoint:
        """A file or an index of shards. With `key`, only that subtree."""

    def write(
        self, checkpoint: Checkpoint, scratch: Path, starts: Mapping[str, int], path: Path
    ) -> None: ...


Call: TypeAlias = "Callable[[Sequence[Array]], list[Array]]"


class Built(Protocol):
    """A model in its target framework."""

    model: Any
    params: Any

    @property
    def findings(self) -> Sequence[Finding]: ...

    @property
    def untraceable(self) -> Sequence[Finding]:
        """Why it runs only eagerly, if it does."""

    @property
    def narrowed(self) -> Mapping[str, DType]:
        """The inputs, outputs and parameters that have 32 bits for 64."""

    def call(self, inputs: Sequence[Array]) -> list[Array]:
        """In the signature's order. Raises RunError."""

    def tensors(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """Every tensor of the ONNX graph, as the framework computes it."""

    def save(self, path: Path) -> None: ...


class Loader(Protocol):
    def load(self, path: Path, signature: Signature, device: Device) -> Call:
        """Called in a worker process, on a file that this adapter wrote."""


class Builder(Loader, Protocol):
    """A framework that an ONNX graph is lowered into."""

    DTYPES: frozenset[DType]

    def build(self, program: Any, signature: Signature, device: Device, mode: str) -> Built:
        """`program` is a `lowering.Program`, from a layer that this one cannot name."""


class Compiler(Loader, Protocol):
    """A runtime that has a file format of its own."""

    def write(
        self, source: Path, signature: Signature, destination: Path, device: Device
    ) -> list[Finding]: ...


class Quantizer(Protocol):
    """A runtime whose own converter lowers the precision."""

    def write_quantized(
        self, source: Path, signature: Signature, destination: Path, narrowing: Any
    ) -> Measured:
        """`narrowing` is a `precision.options.Narrowing`."""
