"""What an adapter says of itself. The registry builds every table from these."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn, Protocol, TypeAlias, TypeVar

from dltypes.errors import MissingPackageError, UsageError
from dltypes.system import packages

if TYPE_CHECKING:
    from dltypes.core.signature import Signature
    from dltypes.formats.header import Header
    from dltypes.protocols import audit, precision, proofs, runtimes
    from dltypes.protocols import models as on_models
    from dltypes.protocols import tensors as on_tensors

T = TypeVar("T")
# Returns the module that meets a protocol. It is a function so that nothing is imported until the
# part is needed, while mypy still holds the module to the protocol.
Part: TypeAlias = Callable[[], T]


@dataclass(frozen=True)
class _Absent:
    """Stands for a part that an adapter does not have."""

    what: str = ""

    def __call__(self) -> NoReturn:
        raise UsageError(f"dltypes has no {self.what}")


_ABSENT = _Absent()


class Submodules:
    """A package whose modules are imported when they are first named."""

    def __init__(self, package: str) -> None:
        self._package = package

    def __getattr__(self, name: str) -> ModuleType:
        framework = self._package.removeprefix("dltypes_")
        purpose = f"working with {framework}"
        try:
            module = import_module(f"{self._package}.{name}")
        except (ImportError, AttributeError) as error:
            raise _unimportable(error, framework, purpose) from error
        used = {each.__name__ for each in vars(module).values() if isinstance(each, ModuleType)}
        if old := [each for each in sorted(used) if packages.outdated(each)]:
            raise packages.missing(old, purpose)
        setattr(self, name, module)
        return module


def _unimportable(
    error: ImportError | AttributeError, framework: str, purpose: str
) -> MissingPackageError:
    if isinstance(error, ModuleNotFoundError):
        package = str(error.name).partition(".")[0]
        if not packages.is_installed(package):
            return packages.missing([package], purpose)
    if old := [each for each in packages.OLDEST if each in sys.modules and packages.outdated(each)]:
        return packages.missing([framework] if framework in old else old, purpose)
    hint = "run `dltypes doctor`; if the framework itself loads, upgrade dltypes"
    return MissingPackageError(f"{purpose} fails with the installed packages: {error}", hint)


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
    # The extra of dltypes that installs those.
    extra: str = ""
    # The modules that run its models, where exporting one needs none of them.
    runners: tuple[str, ...] = ()
    # Whether `provables` reads a graph without its weights.
    reads_lazily: bool = False
    # Where its tensors go if no device is named, for a framework that has none on the host.
    default_device: str | None = None

    dtypes: Part[on_tensors.DTypeAdapter] = _ABSENT
    tensors: Part[on_tensors.TensorAdapter] = _ABSENT
    exchange: Part[on_tensors.ExchangeAdapter] = _ABSENT
    structures: Part[on_tensors.StructureAdapter] = _ABSENT
    sharding: Part[on_tensors.ShardedTensors] = _ABSENT
    memory_formats: Part[on_tensors.MemoryFormats] = _ABSENT

    specs: Part[on_models.SpecAdapter] = _ABSENT
    spec_limits: Part[on_models.SpecLimits] = _ABSENT
    dynamic_shapes: Part[on_models.DynamicShapesReader] = _ABSENT
    models: Part[on_models.ModelAdapter] = _ABSENT
    state_dicts: Part[on_models.StateDictFiles] = _ABSENT
    sources: Part[on_models.SourceAdapter] = _ABSENT
    trials: Part[on_models.Trials] = _ABSENT
    provables: Part[proofs.Provables] = _ABSENT
    pretrained: Part[on_models.PretrainedModels] = _ABSENT
    builder: Part[on_models.Builder] = _ABSENT
    compiler: Part[on_models.Compiler] = _ABSENT
    quantizer: Part[on_models.Quantizer] = _ABSENT

    probe: Part[audit.PromotionProbe] = _ABSENT
    audit_hooks: Part[audit.AuditHooks] = _ABSENT

    runtime: Part[runtimes.Runtime] = _ABSENT
    deployments: Part[proofs.Deployments] = _ABSENT
    block_quantizers: Part[precision.BlockQuantizers] = _ABSENT
    dry_runs: Part[runtimes.DryRuns] = _ABSENT
    providers: Part[runtimes.ExecutionProviders] = _ABSENT
    engine_builder: Part[runtimes.EngineBuilder] = _ABSENT

    def __post_init__(self) -> None:
        for name in [name for name, part in vars(self).items() if part is _ABSENT]:
            object.__setattr__(self, name, _Absent(f"{name} for {self.name}"))

    def provides(self, part: str) -> bool:
        return not isinstance(getattr(self, part), _Absent)
