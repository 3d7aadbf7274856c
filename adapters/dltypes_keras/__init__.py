"""The dltypes adapter for Keras 3, on any backend."""

from typing import TYPE_CHECKING

from dltypes.protocols.manifest import Format, Manifest, Submodules

if TYPE_CHECKING:
    import dltypes.formats.keras as readers
    import dltypes_keras as own
    from dltypes.formats.keras import reader  # noqa: F401
    from dltypes_keras import audit_hooks, dtypes, models, probe, sources, specs, tensors  # noqa: F401
else:
    own = Submodules(__name__)
    readers = Submodules("dltypes.formats.keras")

MANIFEST = Manifest(
    "keras",
    modules=("keras",),
    formats=(
        Format(
            "keras",
            "a Keras model",
            ".keras",
            lambda: readers.reader,
            (".keras",),
            matches=lambda file: "config.json" in (file.members or ()),
            markers=("config.json", "model.weights.h5"),
        ),
    ),
    exporters=("keras", "tensorflow", "tf2onnx"),
    extra="tensorflow",
    dtypes=lambda: own.dtypes,
    tensors=lambda: own.tensors,
    specs=lambda: own.specs,
    models=lambda: own.models,
    sources=lambda: own.sources,
    provables=lambda: own.sources,
    probe=lambda: own.probe,
    audit_hooks=lambda: own.audit_hooks,
)
