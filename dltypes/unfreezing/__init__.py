"""Make the fixed dims of an ONNX graph dynamic.

`planning.py` decides what to change, on the light graph and with the standard library alone.
`rewriting.py` makes those changes, and `parts.py` runs the source at another batch size.
"""
