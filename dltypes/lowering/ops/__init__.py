"""Each ONNX op, written once over the primitives. Importing this fills the table."""

from dltypes.lowering.ops import (  # noqa: F401
    attention,
    control,
    creation,
    detection,
    elementwise,
    fused,
    fused_attention,
    indexing,
    layers,
    packed,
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
