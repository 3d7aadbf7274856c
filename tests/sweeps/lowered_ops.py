"""Lower single ONNX nodes to torch, JAX and TVM, and run them on edge values."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx import TypeProto, helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

import dltypes
from dltypes.errors import DLTypesError, root_cause
from dltypes.ir.workarounds import apply_workarounds
from dltypes.lowering.program import Program
from dltypes_onnx.sessions import silent_options
from tests.sweeps import edges
from tests.sweeps.operands import Data, feeds_of, first_fault

TARGETS = ("torch", "jax", "tvm")


class Fixed(NamedTuple):
    """An operand that is stored in the graph. Without a dtype, it has the swept one."""

    value: object
    dtype: str | None = "int64"


def as_they_are(*arrays):
    return arrays


@dataclass(frozen=True, eq=False)
class Case:
    """One node. `defined` replaces the input values for which ONNX leaves the result open.

    `exact` computes the outputs, where neither ONNX Runtime nor ONNX's reference is exact.
    """

    name: str
    dtypes: tuple
    operands: tuple
    attributes: dict = field(default_factory=dict)
    outputs: int = 1
    defined: Callable = as_they_are
    exact: Callable | None = None

    @property
    def op(self):
        return self.name.partition(",")[0]


class Trial(NamedTuple):
    case: Case
    dtype: str

    def __str__(self):
        return f"{self.case.name} in {self.dtype}"

    @property
    def inputs(self):
        return [x for x in self.case.operands if x is not None and not isinstance(x, Fixed)]

    def feeds(self):
        for kind, arrays in feeds_of(self.inputs, self.dtype):
            with np.errstate(all="ignore"):
                yield kind, [np.asarray(x) for x in self.case.defined(*arrays)]

    def model(self, arrays):
        """Axes of one size share a symbol."""
        given, names, inputs, stored = iter(arrays), [], [], []
        for index, operand in enumerate(self.case.operands):
            names.append("" if operand is None else f"x{index}")
            if isinstance(operand, Fixed):
                array = np.array(operand.value, operand.dtype or arrays[0].dtype)
                stored.append(numpy_helper.from_array(array, names[-1]))
            elif operand is not None:
                x = next(given)
                stated = operand.dims if isinstance(operand, Data) else x.shape
                dims = [dim or f"n{size}" for dim, size in zip(stated, x.shape, strict=True)]
                code = helper.np_dtype_to_tensor_dtype(x.dtype)
                inputs.append(helper.make_tensor_value_info(names[-1], code, dims))
        outputs = [helper.make_value_info(f"y{i}", TypeProto()) for i in range(self.case.outputs)]
        node = helper.make_node(
            self.case.op, names, [y.name for y in outputs], **self.case.attributes
        )
        graph = helper.make_graph([node], "g", inputs, outputs, stored)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
        return shape_inference.infer_shapes(model)


def in_onnx_runtime(model):
    """With its own kernels' faults worked around. None if it has no kernel."""
    apply_workarounds(exact := ir.from_proto(model))
    options = silent_options()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(ir.to_proto(exact).SerializeToString(), options)
    except Exception as error:
        if "NOT_IMPLEMENTED" not in str(error):
            raise
        return None
    return lambda arrays: session.run(None, _named(model, arrays))


def lowered(model, target, device="cpu"):
    """A function of arrays, which gives arrays."""
    program = Program(model)
    weights = {name: array for name, array, _ in program.weights()}
    if target == "tvm":
        return _in_tvm(model, program, weights)
    return {"torch": _in_torch, "jax": _in_jax}[target](program, weights, device)


def _in_torch(program, weights, device):
    import torch

    from dltypes_torch.primitives import TorchPrimitives
    from dltypes_torch.tf32 import without_tf32

    def run(arrays):
        placed = partial(torch.tensor, device=device)
        held = {name: placed(x) for name, x in weights.items()}
        with without_tf32(device != "cpu"):
            results = program.run(TorchPrimitives(placed(0.0)), [*map(placed, arrays)], held)
        return [y.cpu().numpy() for y in results]

    return run


def _in_jax(program, weights, device):
    import jax

    from dltypes_jax.primitives import JaxPrimitives

    function = jax.jit(lambda arrays, held: JaxPrimitives().run(program, arrays, held))

    def run(arrays):
        with jax.enable_x64(), jax.default_device(jax.devices(device)[0]):
            return [*map(np.asarray, function(arrays, weights))]

    return run


def _in_tvm(model, program, weights):
    import tvm

    from dltypes_tvm.primitives import TVMPrimitives

    built = TVMPrimitives(dltypes.signature(model))
    built.main(lambda xs: program.run(built, xs, {n: built.array(x) for n, x in weights.items()}))
    main = tvm.relax.VirtualMachine(tvm.compile(built.module(), "llvm"), tvm.cpu())["main"]
    return lambda arrays: [y.numpy() for y in main(*(tvm.runtime.tensor(x.copy()) for x in arrays))]


def fault_of(trial, target, device="cpu"):
    """What is wrong with its lowering, if anything. A refusal is raised."""
    run = lowered(trial.model(next(trial.feeds())[1]), target, device)
    references = _references(trial)
    for kind, arrays in trial.feeds():
        try:
            actual = run(arrays)
        except DLTypesError:
            raise
        except Exception as error:
            return f"{kind}: it fails: {root_cause(error)}"
        faults = []
        for reference in references:
            expected, own = reference(arrays), actual
            if kind in ("inf", "-inf"):  # The order of a sum decides whether inf - inf is met.
                own = [*map(edges.with_nan_for_infinity, expected, actual)]
            faults.append(first_fault(reference, arrays, expected, own))
            if not faults[-1]:
                break
        if all(faults):
            return f"{kind}: {'; or '.join(faults)}"
    return None


def _references(trial):
    """ONNX Runtime, and then ONNX's definition in NumPy. Each can also run in float64."""
    models = {}

    def model_for(arrays):
        key = tuple(x.dtype for x in arrays)
        return models.get(key) or models.setdefault(key, trial.model(arrays))

    @lru_cache
    def session(serialized):
        return in_onnx_runtime(type(model_for(first)).FromString(serialized))

    def runtime(arrays):
        return session(model_for(arrays).SerializeToString())(arrays)

    def definition(arrays):
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            if trial.case.exact:
                return [np.asarray(y) for y in trial.case.exact(*arrays)]
            model = model_for(arrays)
            return [*map(np.asarray, ReferenceEvaluator(model).run(None, _named(model, arrays)))]

    _, first = next(trial.feeds())
    if trial.case.exact or session(model_for(first).SerializeToString()) is None:
        return [definition]
    return [runtime, definition]


def _named(model, arrays):
    return {port.name: x for port, x in zip(model.graph.input, arrays, strict=True)}
