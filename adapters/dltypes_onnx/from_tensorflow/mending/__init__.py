"""Ops that tf2onnx lacks, gets wrong, or converts only for fixed sizes.

A rule returns the op's result, a list of several, or None to leave it to tf2onnx. The TensorFlow
ops that a rule adds go to tf2onnx as they are. Importing a module registers its rules.
"""

from dltypes_onnx.from_tensorflow.mending import arithmetic, images, scattering, shaping, slicing
from dltypes_onnx.from_tensorflow.mending.rules import RULES

__all__ = ["RULES", "arithmetic", "images", "scattering", "shaping", "slicing"]
