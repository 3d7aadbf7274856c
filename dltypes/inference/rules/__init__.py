"""One module for each family of ops. Importing one registers its rules.

Where the specification leaves open whether a size is valid, a rule follows ONNX Runtime.
"""

from dltypes.inference.rules import (  # noqa: F401
    attention,
    control,
    creation,
    elementwise,
    fused_attention,
    indexing,
    layers,
    microsoft,
    quantized,
    reductions,
    resizing,
    sequences,
    shaping,
    spectra,
    windows,
)
