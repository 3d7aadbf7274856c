"""Convert small ONNX graphs to TensorFlow and to TFLite, and run them on edge values."""

import re
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import compose, helper, numpy_helper, parser
from onnx.reference import ReferenceEvaluator

import dltypes
from dltypes.core.device import CPU
from dltypes.errors import DLTypesError
from dltypes.ir.workarounds import apply_workarounds
from dltypes.system.worker import Worker
from dltypes_litert import targets as litert
from dltypes_onnx.sessions import silent_options
from tests.sweeps import edges
from tests.sweeps.operands import Data, feeds_of, first_fault

OPSET = 21


def as_they_are(*arrays):
    return arrays


@dataclass(frozen=True, eq=False)
class Case:
    """`nodes` read the operands as `a`, `b` and so on, and each name with a `y` first is an output.

    An array among the operands is an input with those values. A constant that is no array gets the
    swept dtype. `defined` replaces the input values for which ONNX leaves the result open.
    """

    nodes: str
    dtypes: tuple
    operands: tuple
    constants: dict
    defined: Callable = as_they_are

    @property
    def ops(self):
        return re.findall(r"= (\w+) ?[<(]", self.nodes)


class Trial(NamedTuple):
    """A case in one dtype, with fixed or with dynamic dims."""

    case: Case
    dtype: str
    is_dynamic: bool

    def feeds(self):
        for kind, arrays in feeds_of(self.case.operands, self.dtype):
            yield kind, [np.asarray(x) for x in self.case.defined(*arrays)]

    def graph(self):
        graph = parser.parse_graph(f"g () => () {{ {self.case.nodes} }}")
        given = zip("abcde", self.case.operands, next(self.feeds())[1], strict=False)
        for name, operand, x in given:
            dims = operand.dims if self.is_dynamic and isinstance(operand, Data) else x.shape
            shape = [f"n{size}" if d is None else d for d, size in zip(dims, x.shape, strict=True)]
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, code, shape))
        for name, value in self.case.constants.items():
            is_typed = isinstance(value, np.ndarray | np.generic)
            array = np.asarray(value) if is_typed else np.array(value).astype(self.dtype)
            graph.initializer.append(numpy_helper.from_array(array, name))
        names = (name for node in graph.node for name in node.output if name.startswith("y"))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        return graph

    def expected(self, arrays):
        """In float64 where that is what the arrays have."""
        is_wide = self.dtype in edges.RELATIVE and any(x.dtype == np.float64 for x in arrays)
        runner = _reference(self.case, "float64" if is_wide else self.dtype)
        with warnings.catch_warnings(action="ignore"):
            return [*map(np.asarray, runner.run(None, dict(zip("abcde", arrays, strict=False))))]


def trials_of(case):
    """Its first dtype has fixed dims too: LiteRT's converter then fuses more."""
    return [Trial(case, case.dtypes[0], False), *(Trial(case, d, True) for d in case.dtypes)]


def _model(graph):
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


@cache
def _reference(case, dtype):
    """ONNX Runtime, with the faults that the other sweeps found in it mended, or else NumPy."""
    model = _model(Trial(case, dtype, False).graph())
    if dtype == "float64" and {"RNN", "GRU", "LSTM"} & {*case.ops}:  # They load, and do not run.
        return ReferenceEvaluator(model)
    apply_workarounds(mended := ir.from_proto(model))
    options = silent_options()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(ir.to_proto(mended).SerializeToString(), options)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return ReferenceEvaluator(model)


class Sweep(ExitStack):
    """`refused` and `wrong` say why, by trial."""

    def __init__(self, to):
        super().__init__()
        self._to, self._worker = to, None
        self.refused, self.wrong = {}, {}

    def run(self, trials):
        """One conversion serves them all, and they are halved where that fails."""
        feeds = [[*trial.feeds()] for trial in trials]
        graphs = [_apart(trial.graph(), f"t{n}_") for n, trial in enumerate(trials)]
        whole = onnx.GraphProto()
        for graph in graphs:
            whole.MergeFrom(graph)
        rounds = [
            [x for own in feeds for x in own[min(n, len(own) - 1)][1]]
            for n in range(max(map(len, feeds)))
        ]
        results = []
        try:
            results.extend(self._results(_model(whole), rounds))
        except DLTypesError as error:
            if len(trials) > 1:
                self.run(trials[: len(trials) // 2])
                self.run(trials[len(trials) // 2 :])
            else:
                (self.wrong if results else self.refused)[trials[0]] = str(error)
            return
        for trial, own, graph in zip(trials, feeds, graphs, strict=True):
            actual = [[next(outputs) for _ in graph.output] for outputs in results]
            for (kind, arrays), outputs in zip(own, actual, strict=False):
                self._compare(trial, kind, arrays, outputs)

    def _results(self, model, rounds):
        if self._to == "tensorflow":
            function = dltypes.convert_model(model, to="tensorflow", verify=False).model
            for arrays in rounds:
                try:
                    yield iter([x.numpy() for x in function(*arrays)])
                except Exception as error:
                    raise DLTypesError(str(error)[-300:]) from error
            return
        with tempfile.TemporaryDirectory() as folder:
            dltypes.convert_model(model, path := Path(folder, "m.tflite"), verify=False)
            signature = dltypes.signature(model)
            for arrays in rounds:
                yield iter(self._in_litert(path, signature, arrays))

    def _in_litert(self, *args):
        """LiteRT cannot share a process with TensorFlow, and a kernel of its may end one."""
        self._worker = self._worker or self.enter_context(Worker("LiteRT"))
        try:
            return self._worker.call(_run_file, *args)
        except DLTypesError as error:
            if "LiteRT refuses" not in error.message:
                self._worker = None
            raise

    def _compare(self, trial, kind, arrays, actual):
        expected = trial.expected(arrays)
        if kind in ("inf", "-inf"):  # The order of a sum decides whether inf - inf is met.
            actual = [*map(edges.with_nan_for_infinity, expected, actual)]
        if fault := first_fault(trial.expected, arrays, expected, actual):
            self.wrong.setdefault(trial, f"{kind}: {fault}")


def _apart(graph, prefix):
    graph = compose.add_prefix_graph(graph, prefix)
    for dim in (dim for port in graph.input for dim in port.type.tensor_type.shape.dim):
        if dim.dim_param:
            dim.dim_param = prefix + dim.dim_param
    return graph


def _run_file(path, signature, arrays):
    return litert.load(path, signature, CPU)(arrays)
