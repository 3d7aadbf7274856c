"""What cannot be converted, in the user's words, with a way forward."""

from __future__ import annotations

import re

from dltypes.ir.untranslatable import OUTSIDE, Refusal

_HINTS = [
    ("PyFunc", "ONNX cannot call Python: write it with TensorFlow ops"),
    ("Table|String|Regex|Unicode", "tokenize outside the model and pass the ids in"),
    ("Cudnn", "build the recurrent layer with use_cudnn=False"),
    ("Sparse|Ragged", "use dense, padded tensors"),
    ("TensorList|TensorArray", "write item i of a TensorArray in step i, and stack it afterwards"),
    ("FFT|Complex|Real$|Imag$", "keep real and imaginary parts apart, and use real DFT matrices"),
    ("Matrix|Cholesky|Svd|Qr|Eig|Lu$", f"ONNX has no decompositions or solvers: {OUTSIDE}"),
    ("Decode|Encode|File|Parse", "read and decode outside the model, and pass tensors in"),
]


class Unsupported(Exception):
    """A rule cannot take this use of its op."""


def for_op(op: str, node: str, why: str = "") -> Refusal:
    hints = (hint for pattern, hint in _HINTS if re.search(pattern, op))
    hint = next(hints, f"write it with other ops, or {OUTSIDE}")
    return Refusal(f"`{op}` ({why})" if why else f"`{op}`", node, hint)


def for_dtype(name: str, node: str) -> Refusal:
    if name == "bfloat16":
        hint = "compute in float32; in Keras, build the model with the float32 policy"
        return Refusal("bfloat16 (tf2onnx would make it float16)", node, hint)
    return Refusal(f"the dtype {name}", node, "use float32 or a plain integer type")
