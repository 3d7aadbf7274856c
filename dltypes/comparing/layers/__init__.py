"""Find where two ONNX graphs part. ONNX Runtime can abort, so all of this runs in a worker.

Names, fusions and layouts differ between exports, so tensors are paired by their values. A is run
first. B is then run node by node, and each of its tensors that equals one of A's is replaced by
A's. Rounding errors therefore never add up, and the pairing stops only at a real difference.
"""
