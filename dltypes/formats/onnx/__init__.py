"""ONNX files, read with the standard library alone."""
