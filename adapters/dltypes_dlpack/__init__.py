"""The dltypes adapter for the arrays of any other library that speaks DLPack."""

from typing import TYPE_CHECKING

from dltypes.protocols.manifest import Manifest, Submodules

if TYPE_CHECKING:
    import dltypes_dlpack as own
    from dltypes_dlpack import exchange, tensors  # noqa: F401
else:
    own = Submodules(__name__)

MANIFEST = Manifest("dlpack", tensors=lambda: own.tensors, exchange=lambda: own.exchange)
