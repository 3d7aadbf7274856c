"""One rule for each builtin op. The sizes that each takes are those of LiteRT's own kernels."""

from dltypes_litert.to_onnx.rules import (  # noqa: F401
    control,
    elementwise,
    indexing,
    layers,
    recurrent,
    shaping,
    slicing,
    windows,
)
