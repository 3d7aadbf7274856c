"""The dltypes adapter for CuPy."""

from typing import TYPE_CHECKING

from dltypes.protocols.manifest import Manifest, Submodules

if TYPE_CHECKING:
    import dltypes_cupy as own
    from dltypes_cupy import dtypes, exchange, tensors  # noqa: F401
else:
    own = Submodules(__name__)

MANIFEST = Manifest(
    "cupy",
    modules=("cupy",),
    default_device="cuda",
    dtypes=lambda: own.dtypes,
    tensors=lambda: own.tensors,
    exchange=lambda: own.exchange,
)
