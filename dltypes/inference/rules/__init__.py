"""One module for each family of ops. Importing one registers its rules.

Where the specification leaves open whether a size is valid, a rule follows ONNX Runtime.
"""

from dltypes.inference.rules import (
    attention,
    control,
    creation,
    elementwise,
    indexing,
    layers,
    microsoft,
    reductions,
    sequences,
    shaping,
    windows,
)

__all__ = [
    "attention",
    "control",
    "creation",
    "elementwise",
    "indexing",
    "layers",
    "microsoft",
    "reductions",
    "sequences",
    "shaping",
    "windows",
]
