"""ONNX as the intermediate representation: building, rewriting and writing graphs."""
