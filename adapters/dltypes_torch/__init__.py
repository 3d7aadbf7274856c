"""The dltypes adapter for PyTorch."""

from typing import TYPE_CHECKING

from dltypes.protocols.manifest import Format, Manifest, Submodules, Target

if TYPE_CHECKING:
    import dltypes.formats.torch as readers
    import dltypes_torch as own
    from dltypes.formats.torch import pt2  # noqa: F401
    from dltypes_torch import (  # noqa: F401
        audit_hooks,
        dtypes,
        exchange,
        models,
        probe,
        sources,
        specs,
        state_dicts,
        structures,
        targets,
        tensors,
        trials,
    )
else:
    own = Submodules(__name__)
    readers = Submodules("dltypes.formats.torch")

MANIFEST = Manifest(
    "torch",
    modules=("torch",),
    formats=(
        Format(
            "pt2",
            "a torch.export archive",
            ".pt2",
            lambda: readers.pt2,
            (".pt2",),
            matches=lambda file: file.has_nested("archive_format"),
        ),
    ),
    targets=(Target("torch", ".pt2", ("torch",), aliases=("pt2",), framework="torch"),),
    exporters=("torch", "onnxscript"),
    dtypes=lambda: own.dtypes,
    tensors=lambda: own.tensors,
    exchange=lambda: own.exchange,
    structures=lambda: own.structures,
    sharding=lambda: own.structures,
    memory_formats=lambda: own.exchange,
    specs=lambda: own.specs,
    dynamic_shapes=lambda: own.specs,
    models=lambda: own.models,
    state_dicts=lambda: own.state_dicts,
    sources=lambda: own.sources,
    trials=lambda: own.trials,
    builder=lambda: own.targets,
    probe=lambda: own.probe,
    audit_hooks=lambda: own.audit_hooks,
)
