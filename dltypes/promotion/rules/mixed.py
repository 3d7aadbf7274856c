"""Mixed precision: what torch's autocast and Keras's policies do to each op.

An op runs in the 16-bit type (`lower`), in float32, or as it would anyway.
"""

from __future__ import annotations

from typing import Literal

from dltypes.promotion.rules.parts import ops_named

Treatment = Literal["lower", "float32"]


def _policy(lower: str, float32: str) -> dict[str, Treatment]:
    treatments: tuple[tuple[Treatment, str], ...] = (("lower", lower), ("float32", float32))
    return {op: treatment for treatment, ops in treatments for op in ops_named(ops)}


_PRODUCTS = "matmul linear conv attention"
POLICIES = {
    "torch": _policy(_PRODUCTS, "prod mse_loss cross_entropy"),
    "torch-cuda": _policy(
        _PRODUCTS,
        "pow exp log reciprocal square sum prod cumulative_sum layer_norm softmax mse_loss "
        "cross_entropy",
    ),
    "keras": _policy(
        "linear conv embedding attention layer_norm batch_norm softmax gelu max_pool",
        "mse_loss cross_entropy",
    ),
}
# These come from the framework's documentation, and have not been run on the device.
DOCUMENTED_ONLY = ("torch-cuda",)
