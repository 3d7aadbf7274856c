"""Each op as a small model. The checker decides whether it is valid. ONNX Runtime runs it, or,
where that has no kernel, ONNX's reference evaluator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, parser
from onnx.reference import ReferenceEvaluator

from dltypes.core.dtype import DType
from dltypes.core.dtype_names import ONNX_CODES, from_array_dtype
from dltypes.errors import UsageError
from dltypes.promotion.operands import Operand, number
from dltypes.promotion.rules.onnx import OPSET, constant_dtype
from dltypes.protocols import Array

_UNARY = """sqrt:Sqrt exp:Exp log:Log sin:Sin cos:Cos tanh:Tanh reciprocal:Reciprocal abs:Abs
    negative:Neg sign:Sign floor:Floor ceil:Ceil round:Round bitwise_invert:BitwiseNot
    sum:ReduceSum prod:ReduceProd mean:ReduceMean max:ReduceMax min:ReduceMin argmax:ArgMax
    argmin:ArgMin nonzero:NonZero asarray:Identity"""
_BINARY = """add:Add subtract:Sub multiply:Mul divide:Div remainder:Mod pow:Pow equal:Equal
    less:Less less_equal:LessOrEqual greater:Greater greater_equal:GreaterOrEqual
    bitwise_and:BitwiseAnd bitwise_or:BitwiseOr bitwise_xor:BitwiseXor maximum:Max minimum:Min
    matmul:MatMul concat:Concat<axis=0> bitwise_left_shift:BitShift<direction="LEFT">
    bitwise_right_shift:BitShift<direction="RIGHT">"""
_TWO = "n = Constant<value=int64[1]{2}>() "
_VARIANCE = "m = ReduceMean(a) d = Sub(a, m) s = Mul(d, d) v = ReduceMean(s) "
_GRAPHS = {
    **{
        op: f"y = {node}({inputs})"
        for table, inputs in ((_UNARY, "a"), (_BINARY, "a, b"))
        for op, node in (entry.split(":") for entry in table.split())
    },
    "floor_divide": "r = Mod(a, b) d = Sub(a, r) y = Div(d, b)",
    "not_equal": "e = Equal(a, b) y = Not(e)",
    "where": "c = Constant<value=bool[2]{1, 0}>() y = Where(c, a, b)",
    "square": "y = Mul(a, a)",
    "var": _VARIANCE + "y = Identity(v)",
    "std": _VARIANCE + "y = Sqrt(v)",
    "cumulative_sum": "x = Constant<value_int=0>() y = CumSum(a, x)",
    "argsort": _TWO + "v, y = TopK<largest=0>(a, n)",
    "count_nonzero": "i = NonZero(a) y = Size(i)",
    "full": _TWO + "y = Expand(a, n)",
    "arange": "y = Range(a, a, a)",
    "zeros": _TWO + "y = ConstantOfShape(n)",
    "ones": _TWO + "z = ConstantOfShape(n) y = Exp(z)",
    "eye": "n = Constant<value_ints=[2, 2]>() z = ConstantOfShape(n) y = EyeLike(z)",
    "linspace": "a = Constant<value_float=1.0>() y = Range(a, a, a)",
}
_BY_KIND = {
    ("floor_divide", "floating"): "q = Div(a, b) y = Floor(q)",
    ("remainder", "floating"): "r = Mod<fmod=1>(a, b) s = Add(r, b) y = Mod<fmod=1>(s, b)",
    ("bitwise_and", "bool"): "y = And(a, b)",
    ("bitwise_or", "bool"): "y = Or(a, b)",
    ("bitwise_xor", "bool"): "y = Xor(a, b)",
    ("bitwise_invert", "bool"): "y = Not(a)",
}
_OLDEST_OPSET = 22  # Every supported release has it.
_providers = ["CPUExecutionProvider"]


class _Type(NamedTuple):
    code: int
    shape: tuple[int, ...]


def enter(mode: str, device: str) -> None:
    onnxruntime.set_default_logger_severity(4)
    if device != "cpu":
        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise UsageError(f"this ONNX Runtime cannot run on {device}", "install onnxruntime-gpu")
        _providers.insert(0, "CUDAExecutionProvider")


def tensor(array: Array, weak: bool) -> Any:
    return array


def function(op: str) -> Callable[..., Any]:
    return partial(_compute, op)


def run(op: str, operands: Sequence[Any], mixed: DType | None) -> tuple[Any, bool]:
    return _compute(op, *operands), False


def _compute(op: str, *values: Any) -> Array:
    operands = tuple(
        Operand(from_array_dtype(v.dtype)) if hasattr(v, "dtype") else number(v) for v in values
    )
    dtypes = [constant_dtype(operand, operands) for operand in operands]
    arrays = [np.asarray(v).astype(d.to("numpy")) for v, d in zip(values, dtypes, strict=True)]
    nodes = _BY_KIND.get((op, dtypes[0].kind if dtypes else ""), _GRAPHS[op])
    types = tuple(_Type(d.to("onnx"), a.shape) for d, a in zip(dtypes, arrays, strict=True))
    result: Array = _runner(nodes, types).run(None, dict(zip("ab", arrays, strict=False)))[0]
    return result


def _model(graph: str, opset: int) -> onnx.ModelProto:
    ir_version = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    return parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}]> g {graph}')


@cache
def _opset() -> int:
    """That of the rules, or else the newest that both onnx and ONNX Runtime have."""
    for opset in range(min(OPSET, onnx.defs.onnx_opset_version()), _OLDEST_OPSET, -1):
        model = _model("(float a) => (float y) {y = Abs(a)}", opset)
        with suppress(onnxruntime.capi.onnxruntime_pybind11_state.Fail):
            onnxruntime.InferenceSession(model.SerializeToString(), None, ["CPUExecutionProvider"])
            return opset
    return _OLDEST_OPSET


@lru_cache(maxsize=64)
def _runner(nodes: str, types: tuple[_Type, ...]) -> Any:
    model = _model(f"() => () {{{nodes}}}", _opset())
    model.graph.input.extend(
        helper.make_tensor_value_info(name, *kind) for name, kind in zip("ab", types, strict=False)
    )
    model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    model.graph.output.extend(info for info in model.graph.value_info if info.name == "y")
    onnx.checker.check_model(model, full_check=True)
    # ONNX Runtime's Python interface takes no complex, bfloat16 or float8 arrays.
    if not {kind.code for kind in types} & set(range(14, 21)):
        try:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            message = model.SerializeToString()
            return onnxruntime.InferenceSession(message, options, _providers, enable_fallback=0)
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
            pass
    knows_ml_dtypes = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16).name == "bfloat16"
    return ReferenceEvaluator(model) if knows_ml_dtypes else _InFloat32(model)


class _InFloat32(NamedTuple):
    """The evaluator of onnx 1.18 fails on narrow floats. Each node's result is rounded instead."""

    model: onnx.ModelProto

    def run(self, outputs: None, feeds: dict[str, Array]) -> list[Array]:
        graph, values = self.model.graph, dict(feeds)
        codes = {info.name: info.type.tensor_type.elem_type for info in graph.value_info}
        for node in graph.node:
            inputs = {name: values[name] for name in node.input}
            narrow = {n: x.astype("f4") for n, x in inputs.items() if x.dtype.isbuiltin == 2}
            results = ReferenceEvaluator(node, opsets={"": _opset()}).run(None, inputs | narrow)
            for name, result in zip(node.output, results, strict=True):
                values[name] = np.asarray(result).astype(ONNX_CODES[codes[name]].to("numpy"))
        return [values["y"]]
