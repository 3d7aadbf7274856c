"""Convert small TensorFlow functions, and run them in ONNX Runtime on edge values."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import tensorflow as tf

from dltypes.errors import DLTypesError, root_cause
from dltypes.ir.workarounds import apply_workarounds
from dltypes.protocols import Tracing
from dltypes_onnx.sessions import silent_options
from dltypes_tensorflow.sources import open_live
from tests.sweeps import edges
from tests.sweeps.operands import Data, feeds_of, first_fault


def as_they_are(*arrays):
    return arrays


@dataclass(frozen=True, eq=False)
class Case:
    """`call` takes a tensor for each operand. An array among them is an input with those values.

    `defined` gets the inputs, and replaces the values for which TensorFlow leaves the result open.
    """

    op: str
    call: Callable
    operands: tuple
    dtypes: tuple
    place: str
    defined: Callable = as_they_are
    is_random: bool = False

    def run(self, arrays):
        with warnings.catch_warnings(action="ignore"):
            return [np.asarray(x) for x in self.results(*map(tf.constant, arrays))]

    def results(self, *tensors):
        return [tf.identity(x) for x in tf.nest.flatten(self.call(*tensors))]


class Trial(NamedTuple):
    """A case in one dtype, with fixed or with dynamic dims."""

    case: Case
    dtype: str
    is_dynamic: bool

    def feeds(self):
        for kind, arrays in feeds_of(self.case.operands, self.dtype, self.is_dynamic):
            yield kind, [np.asarray(x) for x in self.case.defined(*arrays)]

    def specs(self):
        _, arrays = next(self.feeds())
        for operand, x in zip(self.case.operands, arrays, strict=True):
            is_free = self.is_dynamic and isinstance(operand, Data)
            yield tf.TensorSpec(operand.dims if is_free else x.shape, tf.constant(x).dtype)


@dataclass
class Findings:
    """By op and dtype."""

    tried: set = field(default_factory=set)
    refused: dict = field(default_factory=dict)
    wrong: dict = field(default_factory=dict)


def trials_of(case, dtypes=None):
    """Its first dtype has fixed dims too. Those that TensorFlow has no kernel for are left out."""
    wanted = [dtype for dtype in case.dtypes if dtypes is None or dtype in dtypes]
    trials = [Trial(case, dtype, True) for dtype in wanted]
    trials += [Trial(case, dtype, False) for dtype in wanted[:1]]
    return [trial for trial in trials if _results(case, next(trial.feeds())[1]) is not None]


def sweep(trials, together=12):
    found = Findings({(trial.case.op, trial.dtype) for trial in trials})
    for start in range(0, len(trials), together):
        for trial, graph in _exported(trials[start : start + together], found):
            _compare(trial, graph, found)
    return found


def traced_ops(trial):
    function = tf.function(trial.case.results).get_concrete_function(*trial.specs())
    stored = function.graph.as_graph_def()
    inner = (node for each in stored.library.function for node in each.node_def)
    return {node.op for node in (*stored.node, *inner)}


def _results(case, arrays):
    try:
        return case.run(arrays)
    except (tf.errors.OpError, TypeError, ValueError):
        return None


def _exported(trials, found):
    """Each trial with a graph of its own. One conversion serves several."""
    specs, counts = [[*trial.specs()] for trial in trials], []

    def call(*tensors):
        given = iter(tensors)
        pairs = zip(trials, specs, strict=True)
        results = [trial.case.results(*(next(given) for _ in own)) for trial, own in pairs]
        counts[:] = map(len, results)
        return [x for own in results for x in own]

    function = tf.function(call, autograph=False).get_concrete_function(*tf.nest.flatten(specs))
    try:
        with open_live(function, Tracing()) as source:
            model = source.export_onnx()
    except DLTypesError as error:
        if len(trials) == 1:
            found.refused[trials[0].case.op, trials[0].dtype] = error.message
        for trial in trials if len(trials) > 1 else ():
            yield from _exported([trial], found)
        return
    apply_workarounds(model)
    inputs, outputs = iter(model.graph.inputs), iter(model.graph.outputs)
    for trial, own, count in zip(trials, specs, counts, strict=True):
        ports = [next(inputs) for _ in own], [next(outputs) for _ in range(count)]
        yield trial, ir.convenience.extract(model.graph, *ports)


def _compare(trial, graph, found):
    case, key = trial.case, (trial.case.op, trial.dtype)
    model, options = ir.to_proto(ir.Model(graph, ir_version=10)), silent_options()
    options.intra_op_num_threads = 1
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    except Exception as error:
        is_missing = "NOT_IMPLEMENTED" in str(error)
        (found.refused if is_missing else found.wrong)[key] = f"at load: {root_cause(error)}"
        return
    names = [value.name for value in graph.inputs]
    for kind, arrays in trial.feeds():
        if (expected := _results(case, arrays)) is None:
            continue
        try:
            actual = session.run(None, dict(zip(names, map(_as_text, arrays), strict=True)))
        except Exception as error:
            fault = f"ONNX Runtime fails: {root_cause(error)}"
        else:
            if case.is_random:
                expected, actual = ([*map(np.zeros_like, side)] for side in (expected, actual))
            if kind in ("inf", "-inf"):  # The order of a sum decides whether inf - inf is met.
                actual = [*map(edges.with_nan_for_infinity, expected, actual)]
            fault = first_fault(case.run, arrays, [*map(_as_text, expected)], actual)
        if fault:
            dims = "dynamic" if trial.is_dynamic else "fixed"
            found.wrong.setdefault(key, f"{case.place}, {dims} dims, {kind}: {fault}")


def _as_text(x):
    return x.astype(str).astype(object) if x.dtype.kind in "OSU" else x
