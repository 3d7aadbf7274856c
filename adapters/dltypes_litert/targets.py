"""A SavedModel as a `.tflite` file of builtin ops, and running that in LiteRT.

TensorFlow and LiteRT each bring their own copy of the runtime, so a process imports only one.
"""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dltypes.core.device import Device
from dltypes.core.finding import Finding
from dltypes.core.identifiers import identifiers
from dltypes.core.signature import Signature
from dltypes.errors import DLTypesError, RunError, UsageError, excerpt, listing, root_cause
from dltypes.precision.options import Narrowing
from dltypes.protocols import Array
from dltypes.protocols.precision import Measured
from dltypes.system import debug
from dltypes.system.progress import progress
from dltypes.system.quiet import without_logging
from dltypes_litert.interpreter import Interpreter

_SIGNATURE = "serving_default"
_HINT = "write that part with other ops or in float32, or convert --to tensorflow or onnx"


def write(source: Path, signature: Signature, destination: Path, device: Device) -> list[Finding]:
    _require_cpu(device)
    measured = _written(source, destination, lambda new: (new().convert(), Measured(())), True)
    return list(measured.findings)


def write_quantized(
    source: Path, signature: Signature, destination: Path, narrowing: Narrowing
) -> Measured:
    from dltypes_litert.quantization import Search

    def search(new_converter: Callable[[], Any]) -> tuple[bytes, Measured]:
        return Search(new_converter, signature, narrowing, progress).run()

    return _written(source, destination, search, carries_nan=str(narrowing.dtype) != "int8")


def _written(
    source: Path,
    destination: Path,
    convert: Callable[[Callable[[], Any]], tuple[bytes, Measured]],
    carries_nan: bool,
    keeps_gelu: bool = True,
) -> Measured:
    """`convert` is given a function that makes a converter."""
    import tensorflow as tf

    from dltypes_litert.rewriter import write_rewritten

    def new_converter() -> Any:
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, [_SIGNATURE])
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        # By default, a constant infinity becomes the largest finite number.
        converter.canonicalizing_inf_as_min_max_float = not carries_nan
        return converter

    try:
        with (
            tempfile.TemporaryDirectory(dir=source.parent) as folder,
            without_logging(),
            contextlib.nullcontext() if debug.is_on() else _quietly(),
        ):
            write_rewritten(source, Path(folder), carries_nan, keeps_gelu)
            content, measured = convert(new_converter)
    except DLTypesError:
        raise
    except Exception as error:
        findings = _refused_ops(getattr(error, "errors", ()))
        # The converter's own rewrites can hide a GELU from it, and it has no op for the parts.
        if keeps_gelu and any(finding.missing_native_op == "Erfc" for finding in findings):
            return _written(source, destination, convert, carries_nan, keeps_gelu=False)
        if findings:
            return Measured(findings)
        raise RunError(f"LiteRT's converter failed: {root_cause(error)}", _HINT) from error
    destination.write_bytes(content)
    return measured


def load(
    path: Path, signature: Signature, device: Device
) -> Callable[[Sequence[Array]], list[Array]]:
    _require_cpu(device)
    interpreter = Interpreter(path, _SIGNATURE)

    def call(inputs: Sequence[Array]) -> list[Array]:
        feeds = dict(zip(identifiers(signature.inputs), inputs, strict=True))
        try:
            return interpreter.run(feeds, signature.outputs)
        except RunError as error:
            raise RunError(f"LiteRT refuses it: {error.message}", _HINT) from error

    return call


def _refused_ops(errors: Sequence[Any]) -> list[Finding]:
    places: dict[str, dict[str, None]] = {}
    for error in errors:
        if (op := error.operator.name.removeprefix("tf.")) not in ("", "Const"):
            names = (call.name.partition("@") for call in error.location.call)
            place = [name for name, in_function, _ in names if in_function][:1]
            places.setdefault(op, {}).update(dict.fromkeys(map(excerpt, place or [op])))
    message = "LiteRT has no builtin op for this use of TensorFlow's `{}`, at {}"
    return [
        Finding(
            "no-lowering",
            message.format(op, listing(nodes, 4)),
            _HINT,
            next(iter(nodes)),
            missing_native_op=op,
        )
        for op, nodes in places.items()
    ]


def _require_cpu(device: Device) -> None:
    if device.kind != "cpu" or device.number:
        raise UsageError(
            f"a .tflite file cannot be verified on {device}",
            "leave out --device; the file is the same for every delegate",
        )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The converter writes its diagnostics to the process's own stderr, and raises them too."""
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere, contextlib.redirect_stdout(io.StringIO()):
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
