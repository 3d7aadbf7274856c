"""The dltypes adapter for LiteRT, as a source and as a deployment target."""

from typing import TYPE_CHECKING

from dltypes.protocols.manifest import Format, Manifest, Submodules, Target

if TYPE_CHECKING:
    import dltypes.formats.tflite as readers
    import dltypes_litert as own
    from dltypes.formats.tflite import reader  # noqa: F401
    from dltypes_litert import deployments, sources, targets  # noqa: F401
else:
    own = Submodules(__name__)
    readers = Submodules("dltypes.formats.tflite")

MANIFEST = Manifest(
    "litert",
    formats=(
        Format(
            "tflite",
            "a TFLite model",
            ".tflite",
            lambda: readers.reader,
            (".tflite",),
            rb".{4}TFL3",
        ),
    ),
    targets=(
        Target(
            "tflite",
            ".tflite",
            ("tensorflow", "ai_edge_litert"),
            aliases=("litert",),
            framework="tensorflow",
            runtime="litert",
            quantizes_to=("float16", "int8"),
            names_dims=False,
            enforces_limits=False,
        ),
    ),
    extra="litert",
    runners=("ai_edge_litert",),
    reads_lazily=True,
    sources=lambda: own.sources,
    provables=lambda: own.sources,
    deployments=lambda: own.deployments,
    compiler=lambda: own.targets,
    quantizer=lambda: own.targets,
)
