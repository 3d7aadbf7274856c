"""What TensorRT takes, by its published operator list. TensorRT itself is never loaded."""

from typing import TYPE_CHECKING

from dltypes.protocols.manifest import Manifest, Submodules

if TYPE_CHECKING:
    import dltypes_tensorrt as own
    from dltypes_tensorrt import support  # noqa: F401
else:
    own = Submodules(__name__)


MANIFEST = Manifest("tensorrt", engine_builder=lambda: own.support)
