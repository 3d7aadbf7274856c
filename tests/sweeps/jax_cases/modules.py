"""Ops that this JAX does not write, and that older files and jax2tf hold."""

import re
from dataclasses import replace

import jax
from jax import export
from jax._src.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from tests.sweeps.jax_cases.table import FLOAT32, FLOATS, case
from tests.sweeps.operands import EVERY


def written(body, functions):
    """A function of `%x`, whose type is `T`, that gives `%y` of the same. `E` is an element's."""

    def call(x):
        element = f"f{8 * x.dtype.itemsize}"
        text = f"func.func public @main(%x: T) -> T {{ {body}\n return %y : T }} {functions}"
        kinds = {"T": f"tensor<{x.shape[0]}x{element}>", "E": f"tensor<{element}>"}
        kinds |= {"I": f"tensor<{x.shape[0]}xi32>", "K": str(x.shape[0])}
        text = re.sub(r"\b[TEIK]\b", lambda found: kinds[found[0]], text)
        with make_ir_context():
            version = stablehlo.get_current_version()
            serialized = stablehlo.serialize_portable_artifact(ir.Module.parse(text), version)
        same = export.export(jax.jit(lambda x: x))(jax.ShapeDtypeStruct(x.shape, x.dtype))
        return replace(same, mlir_module_serialized=serialized).call(x)

    return call


def module(op, dtypes, body, functions=""):
    case(f"written {op}", op, dtypes, written(body, functions), EVERY, may_be_dynamic=False)


module("logistic", FLOATS, "%y = stablehlo.logistic %x : T")
NARROW = dict.fromkeys("erf sinh cosh asin acos asinh acosh atanh".split(), ("float32", "float16"))
for name, dtypes in (NARROW | {"tan": FLOATS}).items():
    module(
        f"@mhlo.{name}",
        dtypes,
        f"""%y = stablehlo.custom_call @mhlo.{name}(%x)
        {{mhlo.attributes = {{}}, mhlo.version = 1 : i64}} : (T) -> T""",
    )
module(
    "@mhlo.topk",
    FLOATS,
    """%y, %i = stablehlo.custom_call @mhlo.topk(%x)
    {mhlo.attributes = {k = K : i64, largest = true}, mhlo.version = 1 : i64} : (T) -> (T, I)""",
)
module(
    "chlo.atan",
    FLOATS,
    '%y = stablehlo.composite "chlo.atan" %x {decomposition = @atan, version = 1 : i32} : (T) -> T',
    """func.func private @atan(%x: T) -> T {
      %one = stablehlo.constant dense<1.0> : T
      %y = stablehlo.atan2 %x, %one : T
      return %y : T
    }""",
)
module(
    "map",
    FLOAT32,
    """%y = "stablehlo.map"(%x) ({ ^bb0(%a: E):
      %b = stablehlo.exponential_minus_one %a : E
      stablehlo.return %b : E
    }) {dimensions = array<i64: 0>} : (T) -> T""",
)
module(
    "if",
    FLOAT32,
    """%zero = stablehlo.constant dense<0.0> : E
    %top = stablehlo.reduce(%x init: %zero) applies stablehlo.maximum across dimensions = [0]
      : (T, E) -> E
    %p = stablehlo.compare NE, %top, %top : (E, E) -> tensor<i1>
    %y = "stablehlo.if"(%p) ({
      %a = stablehlo.negate %x : T
      stablehlo.return %a : T
    }, { stablehlo.return %x : T }) : (tensor<i1>) -> T""",
)
