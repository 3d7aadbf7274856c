"""Judge a graph in float16 or bfloat16, and convert it to those or to int8."""

from dltypes.protocols.precision import GraphFile
from dltypes_onnx.precision import files
from dltypes_onnx.precision.converting import narrow
from dltypes_onnx.precision.net import Net
from dltypes_onnx.precision.reference import with_baseline
from dltypes_onnx.precision.source import runnable
from dltypes_onnx.precision.verdict import judge

__all__ = ["judge", "load", "narrow", "runnable", "with_baseline"]


def load(file: GraphFile) -> Net:
    return files.at_opset(files.load(file), files.OLDEST_OPSET)
