"""Ops that tf2onnx lacks, gets wrong, or converts only for fixed sizes.

A rule returns the op's result, a list of several, or None to leave it to the next rule and at last
to tf2onnx. The ops that a rule adds are translated in turn. Importing a module registers its rules.
"""

from dltypes_tensorflow.to_onnx.rules import (  # noqa: F401  (they fill the table)
    arithmetic,
    detection,
    diagonals,
    images,
    layers,
    products,
    quantization,
    random,
    reductions,
    scattering,
    shaping,
    slicing,
    sparse,
    special,
    spectra,
    upcasting,
    windows,
)
from dltypes_tensorflow.to_onnx.rules.table import RULES

__all__ = ["RULES"]
