"""Each ONNX op, written once over the primitives. Importing this fills the table."""

from dltypes.lowering.ops import (
    control,
    creation,
    elementwise,
    indexing,
    layers,
    quantized,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    shaping,
    spectra,
    windows,
)

__all__ = [
    "control",
    "creation",
    "elementwise",
    "indexing",
    "layers",
    "quantized",
    "recurrent",
    "reductions",
    "resizing",
    "sampling",
    "sequences",
    "shaping",
    "spectra",
    "windows",
]
