"""The dltypes adapter for ONNX and ONNX Runtime."""

from typing import TYPE_CHECKING

from dltypes.protocols.manifest import Format, Manifest, Submodules, Target

if TYPE_CHECKING:
    import dltypes.formats.onnx as readers
    import dltypes_onnx as own
    from dltypes.formats.onnx import reader  # noqa: F401
    from dltypes_onnx import (  # noqa: F401
        block_quantizers,
        dry_runs,
        dtypes,
        exchange,
        models,
        probe,
        providers,
        runtime,
        specs,
        structures,
        tensors,
    )
else:
    own = Submodules(__name__)
    readers = Submodules("dltypes.formats.onnx")

MANIFEST = Manifest(
    "onnx",
    modules=("onnx", "onnx_ml_pb2", "onnx_ir", "onnxruntime"),
    formats=(
        Format(
            "onnx",
            "an ONNX model",
            "ONNX",
            lambda: readers.reader,
            (".onnx",),
            # A model starts with its IR version, then a field from 2 to 8.
            magic=rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]",
        ),
    ),
    targets=(Target("onnx", ".onnx"),),
    dtypes=lambda: own.dtypes,
    tensors=lambda: own.tensors,
    exchange=lambda: own.exchange,
    structures=lambda: own.structures,
    specs=lambda: own.specs,
    models=lambda: own.models,
    probe=lambda: own.probe,
    runtime=lambda: own.runtime,
    block_quantizers=lambda: own.block_quantizers,
    dry_runs=lambda: own.dry_runs,
    providers=lambda: own.providers,
)
