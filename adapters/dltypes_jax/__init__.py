"""The dltypes adapter for JAX."""

from typing import TYPE_CHECKING

from dltypes.protocols.manifest import Format, Manifest, Submodules, Target

if TYPE_CHECKING:
    import dltypes.formats.jax as readers
    import dltypes_jax as own
    from dltypes.formats.jax import export  # noqa: F401
    from dltypes_jax import (  # noqa: F401
        audit_hooks,
        dtypes,
        exchange,
        models,
        probe,
        sources,
        specs,
        structures,
        targets,
        tensors,
        trials,
    )
else:
    own = Submodules(__name__)
    readers = Submodules("dltypes.formats.jax")

MANIFEST = Manifest(
    "jax",
    modules=("jax", "jaxlib"),
    formats=(
        Format(
            "jax",
            "a JAX export",
            "JAX exports",
            lambda: readers.export,
            (".jaxexp",),
            matches=lambda file: readers.export.is_jax_export(file.blob),
        ),
    ),
    targets=tuple(
        Target(mode, ".jaxexp", ("jax", "flatbuffers"), framework="jax")
        for mode in ("jax", "jax-x64")
    ),
    exporters=("jax",),
    dtypes=lambda: own.dtypes,
    tensors=lambda: own.tensors,
    exchange=lambda: own.exchange,
    structures=lambda: own.structures,
    sharding=lambda: own.structures,
    specs=lambda: own.specs,
    spec_limits=lambda: own.specs,
    models=lambda: own.models,
    sources=lambda: own.sources,
    trials=lambda: own.trials,
    builder=lambda: own.targets,
    probe=lambda: own.probe,
    audit_hooks=lambda: own.audit_hooks,
)
