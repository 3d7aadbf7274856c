"""Each ONNX op, written once over the primitives. Importing this fills the table."""

from dltypes.lowering.ops import (  # noqa: F401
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
