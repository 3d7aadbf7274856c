"""What an adapter says of itself. The registry builds every table from these."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

if TYPE_CHECKING:
    from dltypes import protocols
    from dltypes.core.signature import Signature
    from dltypes.formats.header import Header

T = TypeVar("T")
# Returns the module that meets a protocol. It is a function so that nothing is imported until the
# part is needed, while mypy still holds the module to the protocol.
Part: TypeAlias = Callable[[], T] | None


class Submodules:
    """A package whose modules are imported when they are first named."""

    def __init__(self, package: str) -> None:
        self._package = package

    def __getattr__(self, name: str) -> ModuleType:
        setattr(self, name, module := import_module(f"{self._package}.{name}"))
        return module


class Reader(Protocol):
    def read(self, path: Path, /) -> list[Signature]:
        """Every signature in the file. No weights are loaded, and no code from it is run."""


@dataclass(frozen=True)
class Format:
    """A file format. `title` names one such file in a message, and `label` the format in a list."""

    name: str
    title: str
    label: str | None
    reader: Callable[[], Reader]
    suffixes: tuple[str, ...] = ()
    # A regular expression for the first 64 bytes.
    magic: bytes | None = None
    # A test for a format that has no magic bytes.
    matches: Callable[[Header], bool] | None = None
    # The files by which a folder in this format is known.
    markers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Target:
    """What a model can be converted to."""

    name: str
    suffix: str
    # The modules that must be installed.
    packages: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    # The adapter whose `builder` the ONNX graph is lowered into, if any.
    framework: str | None = None
    # The adapter whose `compiler` writes the file, from the lowered model or else from the graph.
    runtime: str | None = None
    # Where the result is a folder, a file that it has.
    marker: str | None = None
    # The dtypes that the runtime's `quantizer` makes from a float32 model.
    quantizes_to: tuple[str, ...] = ()
    # Whether the model ties dims that have one name, and whether it enforces limits on them.
    names_dims: bool = True
    enforces_limits: bool = True


@dataclass(frozen=True)
class Manifest:
    """An adapter's package has one, as `MANIFEST`. Importing it must not import the framework."""

    name: str
    # The top-level modules in which the framework's classes are defined.
    modules: tuple[str, ...] = ()
    formats: tuple[Format, ...] = ()
    targets: tuple[Target, ...] = ()
    # The modules that `sources` needs to export to ONNX.
    exporters: tuple[str, ...] = ()

    dtypes: Part[protocols.DTypeAdapter] = None
    tensors: Part[protocols.TensorAdapter] = None
    exchange: Part[protocols.ExchangeAdapter] = None
    structures: Part[protocols.StructureAdapter] = None
    sharding: Part[protocols.ShardedTensors] = None
    memory_formats: Part[protocols.MemoryFormats] = None

    specs: Part[protocols.SpecAdapter] = None
    dynamic_shapes: Part[protocols.DynamicShapesReader] = None
    models: Part[protocols.ModelAdapter] = None
    state_dicts: Part[protocols.StateDictFiles] = None
    sources: Part[protocols.SourceAdapter] = None
    builder: Part[protocols.Builder] = None
    compiler: Part[protocols.Compiler] = None
    quantizer: Part[protocols.Quantizer] = None

    probe: Part[protocols.PromotionProbe] = None
    audit_hooks: Part[protocols.AuditHooks] = None

    runtime: Part[protocols.Runtime] = None
    dry_runs: Part[protocols.DryRuns] = None
    providers: Part[protocols.ExecutionProviders] = None
    engine_builder: Part[protocols.EngineBuilder] = None
