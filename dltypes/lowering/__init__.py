"""ONNX to torch, JAX and TensorFlow: one interpreter over the primitives that each supplies."""
