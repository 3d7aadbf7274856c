"""The dltypes adapter for NumPy and ml_dtypes."""

from typing import TYPE_CHECKING

from dltypes.protocols.manifest import Format, Manifest, Submodules

if TYPE_CHECKING:
    import dltypes.formats as readers
    import dltypes_numpy as own
    from dltypes.formats import gguf, npz, safetensors  # noqa: F401
    from dltypes_numpy import dtypes, exchange, probe, tensors  # noqa: F401
else:
    own = Submodules(__name__)
    readers = Submodules("dltypes.formats")

MANIFEST = Manifest(
    "numpy",
    modules=("numpy", "ml_dtypes"),
    formats=(
        Format(
            "safetensors",
            "a safetensors file",
            "safetensors",
            lambda: readers.safetensors,
            (".safetensors",),
            magic=rb"(?!PK\x03\x04).{5}\0\0\0\{",
            matches=lambda file: (
                file.head.lstrip().startswith(b"{") and file.path.name.endswith(".index.json")
            ),
        ),
        Format(
            "npz",
            "a NumPy archive",
            ".npz",
            lambda: readers.npz,
            (".npz",),
            matches=lambda file: (
                file.members is not None and all(name.endswith(".npy") for name in file.members)
            ),
        ),
        Format("gguf", "a GGUF file", "GGUF", lambda: readers.gguf, (".gguf",), magic=rb"GGUF"),
        Format("npy", "a NumPy array", None, lambda: readers.npz, (".npy",), magic=rb"\x93NUMPY"),
    ),
    dtypes=lambda: own.dtypes,
    tensors=lambda: own.tensors,
    exchange=lambda: own.exchange,
    probe=lambda: own.probe,
)
