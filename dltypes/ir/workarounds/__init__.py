"""Rewrite the nodes of an exported graph that ONNX Runtime gets wrong at their edges.

The replacements are standard ops, so the file is right in any runtime. A graph that goes on to
another framework needs none of this.
"""

from __future__ import annotations

import onnx_ir as ir

from dltypes.ir.rewriter import RULES, apply_rules
from dltypes.ir.workarounds import floats, integers  # noqa: F401  (they fill RULES)

# From here on, every reduction takes its axes as an input.
MIN_OPSET = 18


def apply_workarounds(model: ir.Model, carries_nan: bool = True) -> None:
    """Rewrite the model in place. Without `carries_nan`, as before quantizing, NaN may be lost."""
    apply_rules(model, RULES, carries_nan)
