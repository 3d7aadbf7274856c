"""ONNX to torch, JAX and TensorFlow: one interpreter over the primitives that each supplies."""

from dltypes_onnx.lowering import ops
from dltypes_onnx.lowering.program import Program

__all__ = ["Program", "ops"]
