"""The dltypes adapter for Hugging Face transformers. It exports through the torch adapter."""

from typing import TYPE_CHECKING

from dltypes.protocols.manifest import Manifest, Submodules

if TYPE_CHECKING:
    import dltypes_transformers as own
    from dltypes_transformers import sources  # noqa: F401
else:
    own = Submodules(__name__)

MANIFEST = Manifest(
    "transformers",
    modules=("transformers", "sentence_transformers"),
    exporters=("torch", "onnxscript", "transformers"),
    sources=lambda: own.sources,
    pretrained=lambda: own.sources,
)
