"""What a caller may ask of a model's precision."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Real
from typing import Any

from dltypes.core.precision import QUANTIZED
from dltypes.errors import UsageError, listing
from dltypes.exchange import specs
from dltypes.precision.options import Narrowing
from dltypes.protocols.deployments import TENSORRT
from dltypes.protocols.manifest import Target
from dltypes.system import packages


def narrowing_from(
    dtype: Any,
    min_cosine: float | None,
    max_error: float | None,
    keep: str | Iterable[str],
    cast_io: bool,
    int32_inputs: bool,
) -> Narrowing | None:
    globs = (keep,) if isinstance(keep, str) else tuple(keep)
    given = {"--min-cosine": min_cosine is not None, "--keep": globs, "--cast-io": cast_io}
    if dtype is None and (flag := next((flag for flag in given if given[flag]), None)):
        raise UsageError(f"{flag} is about a change of precision", "pass --dtype as well")
    if dtype is None and not int32_inputs:
        return None
    from dltypes.verify.budget import MIN_COSINES, Budget

    narrow = None if dtype is None else specs.dtype(dtype)
    name = narrow.name if narrow else "float32"
    if name not in MIN_COSINES:
        raise UsageError(
            f"a model cannot be converted to {name}", f"choose among {listing(MIN_COSINES)}"
        )
    if min_cosine is not None and not (isinstance(min_cosine, Real) and 0 < float(min_cosine) <= 1):
        raise UsageError(f"the least cosine is {min_cosine!r}", "give a number above 0, up to 1")
    if globs and name == "float32":
        raise UsageError("--keep leaves nodes in float32, as all will be", "leave it out")
    if cast_io and name in QUANTIZED:
        raise UsageError(f"an {name} model takes and returns floats", "leave out --cast-io")
    budget = Budget.usual(name)
    if min_cosine is not None or max_error is not None:
        budget = Budget(min_cosine, max_error, by_logits=budget.by_logits)
    return Narrowing(narrow, budget, keep=globs, cast_io=cast_io, int32_inputs=int32_inputs)


def require_fit(narrowing: Narrowing, target: Target, has_data: bool, runtime: str | None) -> None:
    name = str(narrowing.dtype)
    if name in QUANTIZED and not has_data:
        raise UsageError(f"{name} needs real inputs to calibrate on", "pass them with --data")
    if name == "int4" and (target.name != "onnx" or runtime == TENSORRT):
        message = "int4 is written in ONNX Runtime's own ops, which no other runtime has"
        raise UsageError(message, "choose int8, or write an ONNX file for ONNX Runtime")
    if name == "int4":  # Its quantizers and its lookup in packed bytes came then.
        packages.require_release("onnxruntime", "1.23", "int4")
    if target.name != "tflite":
        return
    if name == "bfloat16":
        raise UsageError("LiteRT has no bfloat16 models", "choose float16 or int8")
    if narrowing.keep or (narrowing.cast_io and name == "float16"):
        flag = "--keep" if narrowing.keep else "--cast-io"
        raise UsageError(f"LiteRT's converter does not take {flag}", "leave it out")
