"""The dltypes adapter for TVM, as a deployment target."""

from typing import TYPE_CHECKING

from dltypes.protocols.manifest import Manifest, Submodules, Target

if TYPE_CHECKING:
    import dltypes_tvm as own
    from dltypes_tvm import targets  # noqa: F401
else:
    own = Submodules(__name__)


MANIFEST = Manifest(
    "tvm",
    targets=(Target("tvm", ".so", ("tvm",), runtime="tvm", enforces_limits=False),),
    compiler=lambda: own.targets,
)
