"""What cannot be translated, in the user's words, with a way forward."""

from __future__ import annotations

import re

from dltypes.ir.untranslatable import OUTSIDE

_KINDS = [
    (
        r"lapack|solver|cholesky|triangular_solve|blas|_lu_|Eigh|Qr|Lu",
        "linear algebra",
        f"ONNX has no matrix decompositions or solvers: {OUTSIDE}",
    ),
    (r"callback|infeed|outfeed|send|recv", "a call to the host", "remove the callback or print"),
    (r"rng", "XLA's own random numbers", "use a threefry key, or pass the numbers in"),
    (
        r"^all_|collective|reduce_scatter|partition_id|replica_id|manual_computation|SPMD",
        "work across devices",
        "export the function for one device, without shard_map or pmap",
    ),
    (r"triton|mosaic|tpu_custom", "a Pallas kernel", "export its plain JAX version"),
]


class Unsupported(Exception):
    def __init__(self, what: str, hint: str) -> None:
        self.what, self.hint = what, hint


def for_op(name: str) -> Unsupported:
    for pattern, kind, hint in _KINDS:
        if re.search(pattern, name):
            return Unsupported(f"`{name.lstrip('@')}` ({kind})", hint)
    hint = f"write it with other ops, or {OUTSIDE}"
    return Unsupported(f"the custom call `{name[1:]}`" if name[0] == "@" else f"`{name}`", hint)


def for_type(element: str) -> Unsupported:
    if element.startswith("complex"):
        return Unsupported("complex numbers", "keep real and imaginary parts in separate arrays")
    if "token" in element:
        return Unsupported("an ordered side effect", "remove the callback or print")
    return Unsupported(f"the type `{element}`", "use floats of 16 bits or more, and integers of 8")
