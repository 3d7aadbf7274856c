"""The dltypes adapter for TensorFlow."""

from typing import TYPE_CHECKING

from dltypes.protocols.manifest import Format, Manifest, Submodules, Target

if TYPE_CHECKING:
    import dltypes.formats.tensorflow as readers
    import dltypes_tensorflow as own
    from dltypes.formats.tensorflow import saved_model  # noqa: F401
    from dltypes_tensorflow import (  # noqa: F401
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
    )
else:
    own = Submodules(__name__)
    readers = Submodules("dltypes.formats.tensorflow")

MANIFEST = Manifest(
    "tensorflow",
    modules=("tensorflow",),
    formats=(
        Format(
            "savedmodel",
            "a SavedModel",
            "SavedModel",
            lambda: readers.saved_model,
            markers=("saved_model.pb",),
        ),
    ),
    targets=(
        Target(
            "tensorflow",
            "",
            ("tensorflow",),
            aliases=("savedmodel",),
            framework="tensorflow",
            marker="saved_model.pb",
            names_dims=False,
            enforces_limits=False,
        ),
    ),
    exporters=("tensorflow", "tf2onnx"),
    extra="tensorflow",
    dtypes=lambda: own.dtypes,
    tensors=lambda: own.tensors,
    exchange=lambda: own.exchange,
    structures=lambda: own.structures,
    specs=lambda: own.specs,
    models=lambda: own.models,
    sources=lambda: own.sources,
    provables=lambda: own.sources,
    builder=lambda: own.targets,
    probe=lambda: own.probe,
    audit_hooks=lambda: own.audit_hooks,
)
