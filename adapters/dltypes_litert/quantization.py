"""Have TensorFlow's converter lower a model's precision, as far as the budget allows."""

from __future__ import annotations

import bisect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from dltypes.core.finding import Finding
from dltypes.core.identifiers import identifiers
from dltypes.core.precision import Layer, Precision
from dltypes.core.signature import Signature
from dltypes.precision.options import Narrowing
from dltypes.protocols import Feeds
from dltypes.protocols.precision import Batch, Measured, Progress
from dltypes.verify.budget import AIMS, LEAST_SHARE
from dltypes.verify.fidelity import Fidelity, of_outputs, total

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")
_WIDE_ACTIVATIONS = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8


@dataclass(frozen=True)
class _Candidate:
    content: bytes
    how: str
    # An op's output: why that op stays in float32.
    reasons: Mapping[str, str] = field(default_factory=dict)


class Search:
    """`converter` makes a new TFLiteConverter for the float32 model."""

    def __init__(
        self,
        converter: Callable[[], Any],
        signature: Signature,
        narrowing: Narrowing,
        progress: Progress,
    ) -> None:
        self._converter, self._signature = converter, signature
        self._narrowing, self._progress = narrowing, progress
        self._float = converter().convert()

    def run(self) -> tuple[bytes, Measured]:
        """The first candidate that meets the budget with room to spare, or else the best."""
        narrowing, tried = self._narrowing, []
        budget, parts = narrowing.budget, (narrowing.calibration, narrowing.held_out)
        for candidate in self._candidates():
            calibrated, held_out = (self._fidelity(candidate.content, part) for part in parts)
            worse = max(calibrated, held_out, key=budget.spent)
            judged = held_out if narrowing.held_out else calibrated
            tried.append((budget.spent(worse), worse, judged, candidate))
            if budget.spent(calibrated) <= AIMS[0] and budget.spent(held_out) <= 1:
                tried = tried[-1:]
                break
        if not tried:
            message = "nothing in it can be int8: LiteRT's converter leaves all of it as it is"
            return b"", Measured([Finding("budget-missed", message, "leave out --dtype")])
        spent, worse, judged, best = min(tried, key=lambda each: each[0])
        if spent > 1:
            return b"", Measured(budget.findings(worse, best.how))
        calibration_count, held_out_count = (sum(batch.count for batch in part) for part in parts)
        precision = Precision(
            str(narrowing.dtype),
            calibration_count + held_out_count,
            held_out_count,
            layers=tuple(_layers(best)),
            budget=budget.limits,
        )
        return best.content, Measured((), judged.stated_in(precision))

    def _candidates(self) -> Iterator[_Candidate]:
        """The first three of int8 have one size, and the earlier ones run on more devices."""
        if str(self._narrowing.dtype) == "float16":
            converter = self._optimizing(calibrated=False)
            converter.target_spec.supported_types = [tf.float16]
            yield _Candidate(converter.convert(), "its weights in float16")
            return
        wide = self._optimizing(calibrated=True)
        wide.target_spec.supported_ops = [_WIDE_ACTIVATIONS, tf.lite.OpsSet.TFLITE_BUILTINS]
        ways: tuple[tuple[str, Callable[[], tuple[bytes, Mapping[str, str]]]], ...] = (
            ("weights and activations in int8", lambda: _candidate(self._optimizing(True))),
            ("int8 weights and int16 activations", lambda: _candidate(wide)),
            ("int8 weights and dynamic scales", lambda: _candidate(self._optimizing(False))),
            ("its most sensitive ops in float32", self._backed_off),
        )
        for how, convert in ways:
            self._progress(f"trying {how}")
            try:
                content, reasons = convert()
            except Exception:
                # Calibration has no form for some ops. The third way needs none, and must work.
                if "dynamic" in how:
                    raise
                continue
            # Dynamic scales pass over small weights, and may leave the float32 model as it was.
            if _has_int8(content):
                yield _Candidate(content, how, reasons)

    def _optimizing(self, calibrated: bool) -> Any:
        converter = self._converter()
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if calibrated:
            converter.representative_dataset = self._samples
        return converter

    def _samples(self) -> Iterator[Feeds]:
        return (self._named(batch.load()) for batch in self._narrowing.calibration)

    def _named(self, feeds: Feeds) -> Feeds:
        inputs = self._signature.inputs
        return dict(zip(identifiers(inputs), (feeds[name] for name in inputs), strict=True))

    def _backed_off(self) -> tuple[bytes, Mapping[str, str]]:
        tools, budget = tf.lite.experimental, self._narrowing.budget
        debugger = tools.QuantizationDebugger(
            converter=self._optimizing(True), debug_dataset=self._samples
        )
        ops = {name: size for name, _, _, size in _weighted_ops(self._float)}

        @cache
        def without(*names: str) -> bytes:
            debugger.options = tools.QuantizationDebugOptions(denylisted_nodes=list(names))
            return bytes(debugger.get_nondebug_quantized_model())

        def spent(names: Sequence[str], batches: Sequence[Batch]) -> float:
            return budget.spent(self._fidelity(without(*names), batches))

        batches = self._narrowing.calibration
        order = sorted(ops, key=lambda name: spent([name], batches[:1]))
        sizes = np.cumsum([ops[name] for name in order])
        most = int((sizes <= (1 - LEAST_SHARE) * sum(ops.values())).sum())
        count = bisect.bisect(
            range(most), False, key=lambda n: spent(order[:n], batches) <= AIMS[0]
        )
        return without(*order[:count]), dict.fromkeys(
            order[:count], "it is among the most sensitive"
        )

    def _fidelity(self, content: bytes, batches: Sequence[Batch]) -> Fidelity:
        def of(feeds: Feeds) -> Fidelity:
            expected = _interpreter(self._float).get_signature_runner()(**self._named(feeds))
            try:
                actual = _interpreter(content).get_signature_runner()(**self._named(feeds))
            except (RuntimeError, ValueError) as error:
                return Fidelity.faulty(next(iter(expected)), f"cannot be computed: {error}")
            return of_outputs(expected, actual, feeds, baseline=self._narrowing.budget.baseline)

        return total(of(batch.load()) for batch in batches)


def _candidate(converter: Any) -> tuple[bytes, Mapping[str, str]]:
    return converter.convert(), {}


def _interpreter(content: bytes) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return tf.lite.Interpreter(model_content=content)


def _has_int8(content: bytes) -> bool:
    return any(tensor["dtype"] == np.int8 for tensor in _interpreter(content).get_tensor_details())


def _weighted_ops(content: bytes) -> Iterator[tuple[str, str, list[Any], int]]:
    """Each one's output name, its kind, its output and its weight, and the weight's size."""
    interpreter = _interpreter(content)
    tensors = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
    for op in interpreter._get_ops_details():
        if op["op_name"] in _WEIGHTED:
            output, weight = tensors[op["outputs"][0]], tensors[op["inputs"][1]]
            yield output["name"], op["op_name"], [output, weight], int(np.prod(weight["shape"]))


def _layers(candidate: _Candidate) -> Iterator[Layer]:
    for name, op, (output, weight), _ in _weighted_ops(candidate.content):
        scale, zero = output["quantization"]
        if scale:
            limits = np.iinfo(output["dtype"])
            peak = scale * max(limits.max - zero, zero - limits.min)
            yield Layer(name, op, np.dtype(output["dtype"]).name, peak)
        else:
            dtype = "int8 weights" if weight["dtype"] == np.int8 else "float32"
            yield Layer(name, op, dtype, reason=candidate.reasons.get(name))
