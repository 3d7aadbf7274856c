"""Export torch's own samples of its ops, and run them in ONNX Runtime on edge values."""

import random
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

from dltypes.core.errors import RunError, root_cause
from dltypes_onnx.sessions import silent_options
from dltypes_onnx.workarounds import apply_workarounds
from dltypes_torch.export import export_program
from dltypes_torch.isolation import quietly
from tests.sweeps import edges

OPS = {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}
_MAX_VALUES = 20_000

# Only their dtypes and shapes can be compared here.
_UNINITIALIZED = {name for name in OPS if "empty" in name}
_RANDOM = {"Bernoulli", "Dropout", "Multinomial", "RandomNormalLike", "RandomUniformLike"}
# Which of several equal values they point to is left open.
_UNSTABLE = ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode", "max_pool")

# Every value is a sum over a whole window, so it is as exact as the largest is, and an infinity
# may meet a weight of 0 or its opposite, by the order of the sum.
_MIXING = re.compile(r"fft|stft|interpolate|upsample|grid_sampl|linalg.det|logdet")
# ONNX holds their epsilon in float32.
_WITH_EPSILON = re.compile("layer_norm|batch_norm|group_norm|instance_norm")


@dataclass(eq=False)
class Case:
    """`call` takes the tensors. `free` are the positions of those whose values may be replaced."""

    op: str
    dtype: str
    call: Callable
    tensors: list
    free: list
    about: str = ""
    refusal: str | None = None
    faults: dict = field(default_factory=dict)

    def run(self, arrays):
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            return [x.numpy(force=True) for x in self.results(map(torch.tensor, arrays))]

    def results(self, tensors):
        leaves = pytree.tree_leaves(self.call(*tensors))
        results = [x for x in leaves if isinstance(x, torch.Tensor)]
        return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]


def cases_of(name, dtype, count):
    op, own = OPS[name], getattr(torch, dtype)
    if own not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        samples = list(op.sample_inputs("cpu", own))
    random.Random(0).shuffle(samples)
    cases = filter(None, (_case(name, dtype, sample) for sample in samples))
    return [
        *_on_every_edge(name, dtype),
        *(case for case, _ in zip(cases, range(count), strict=False)),
    ]


def _case(name, dtype, sample):
    op = OPS[name]
    leaves, tree = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    tensors = [leaves[i] for i in places]
    if any(x.layout != torch.strided or x.is_complex() or x.numel() > _MAX_VALUES for x in tensors):
        return None

    def call(*given):
        by_place = dict(zip(places, given, strict=True))
        first, args, kwargs = tree.unflatten([by_place.get(i, x) for i, x in enumerate(leaves)])
        return op.op(first, *args, **kwargs)

    # Other int64 tensors may be indices.
    data = len(pytree.tree_leaves(sample.input)) + isinstance(op, BinaryUfuncInfo)
    free = [i for i, x in enumerate(tensors) if x.dtype != torch.int64 or places[i] < data]
    free = [i for i in free if tensors[i].dtype in (getattr(torch, dtype), torch.bool)]
    shown = pytree.tree_map_only(torch.Tensor, lambda x: list(x.shape), tree.unflatten(leaves))
    tensors = [x.detach().clone(memory_format=torch.contiguous_format) for x in tensors]
    return Case(name, dtype, call, tensors, free, str(shown))


def _on_every_edge(name, dtype):
    op, values = OPS[name], torch.tensor(edges.every_edge(dtype))
    if isinstance(op, UnaryUfuncInfo):
        kwargs = op.sample_kwargs("cpu", values.dtype, values)[0]
        yield Case(name, dtype, lambda x: op.op(x, **kwargs), [values], [], "every edge")
    # A polynomial takes as many steps as its second operand says.
    elif isinstance(op, BinaryUfuncInfo) and "polynomial" not in name:
        kwargs = op.sample_kwargs("cpu", values.dtype, values)[0]
        others = values if values.is_floating_point() or dtype == "bool" else values[values != 0]
        pairs = [x.flatten().clone() for x in torch.meshgrid(values, others, indexing="ij")]
        yield Case(name, dtype, lambda a, b: op.op(a, b, **kwargs), pairs, [], "every pair")


class _Together(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, tensors):
        pairs = zip(self.cases, tensors, strict=True)
        return [[x.clone() for x in case.results(own)] for case, own in pairs]


def sweep(cases, kinds_of=lambda case: (*edges.FLOAT_KINDS, *edges.WHOLE_KINDS)):
    """Fills in each case's refusal or faults, and returns those that torch itself runs."""
    runnable = [case for case in cases if _results(case, [x.numpy() for x in case.tensors])]
    for case, graph in _exported(runnable):
        model = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
        options = silent_options()
        options.intra_op_num_threads = 1
        try:
            session = onnxruntime.InferenceSession(model, options)
        except Exception as error:
            case.refusal = f"ONNX Runtime cannot load it: {root_cause(error)}"
        else:
            is_drawn = case.op in _UNINITIALIZED or any(node.op_type in _RANDOM for node in graph)
            _compare(case, session, () if is_drawn else kinds_of(case), is_drawn)
    return runnable


def _results(case, arrays):
    try:
        return case.run(arrays)
    except Exception:
        return None


def _exported(cases):
    """Each case with a graph of its own. One export serves many, since each takes a second."""
    if not cases:
        return
    try:
        model = _export(cases)
    except RunError as error:
        yield from _exported_apart(cases, error)
        return
    inputs, outputs = iter(model.graph.inputs), iter(model.graph.outputs)
    for case in cases:
        count = len(case.run([x.numpy() for x in case.tensors]))
        own = [next(inputs) for _ in case.tensors], [next(outputs) for _ in range(count)]
        yield case, ir.convenience.extract(model.graph, *own)


def _exported_apart(cases, error):
    if len(cases) == 1:
        cases[0].refusal = error.message
        return
    for key in (lambda case: case.op, lambda case: case.dtype, lambda case: cases.index(case) % 2):
        if len(names := dict.fromkeys(map(key, cases))) > 1:
            break
    for name in names:
        yield from _exported([case for case in cases if key(case) == name])


def _export(cases):
    examples = ([[x.clone() for x in case.tensors] for case in cases],)
    try:
        with quietly():
            program = torch.export.export(_Together(cases), examples)
    except Exception as error:
        raise RunError(f"torch.export cannot trace it: {root_cause(error)}") from error
    model = export_program(program).model
    apply_workarounds(model)
    return model


def _compare(case, session, kinds, is_drawn):
    own = [x.numpy() for x in case.tensors]
    is_float = case.dtype.startswith("float")
    fitting = [k for k in kinds if k in (edges.FLOAT_KINDS if is_float else edges.WHOLE_KINDS)]
    if _MIXING.search(case.op):
        fitting = [kind for kind in fitting if kind not in ("inf", "-inf", "nan")]
    names = [port.name for port in session.get_inputs()]
    for kind in ("its own", *(fitting if case.free else ())):
        generator = np.random.default_rng(0)
        arrays = [
            edges.filled(x, kind, generator) if i in case.free and kind in fitting else x
            for i, x in enumerate(own)
        ]
        if (expected := _results(case, arrays)) is None:
            continue
        try:
            actual = session.run(None, dict(zip(names, arrays, strict=True)))
        except Exception as error:
            cause = f"ONNX Runtime fails: {root_cause(error)}"
            if kind not in fitting:  # Verification meets this too, and refuses.
                case.refusal = cause
                return
            case.faults[kind] = cause
            continue
        if is_drawn:
            expected, actual = (list(map(np.zeros_like, side)) for side in (expected, actual))
        elif _may_tie(case, arrays):
            expected[-1], actual[-1] = np.zeros_like(expected[-1]), np.zeros_like(actual[-1])
        if kind in ("inf", "-inf"):  # The order of a sum decides whether inf - inf is met.
            actual = list(map(edges.with_nan_for_infinity, expected, actual))
        if fault := _fault(case, arrays, expected, actual):
            case.faults[kind] = fault


def _may_tie(case, arrays):
    is_unstable = any(word in case.op for word in _UNSTABLE) and "'stable': True" not in case.about
    is_unstable &= case.op == "argsort" or len(case.run(arrays)) == 2
    if "max_pool" in case.op:  # torch takes the first of equal values, and the last of NaNs.
        return is_unstable and np.isnan(arrays[0]).any()
    return is_unstable and len(np.unique(arrays[0])) < arrays[0].size


def _fault(case, arrays, expected, actual):
    if not any(map(edges.fault, expected, actual)):
        return None
    try:
        noises, exact = edges.rounding_noise(case.run, arrays, expected)
    except Exception:  # The op has no float64 form.
        noises, exact = [0.0] * len(expected), expected
    if _MIXING.search(case.op) or _WITH_EPSILON.search(case.op):
        coarse = np.dtype("float32" if _WITH_EPSILON.search(case.op) else expected[0].dtype)
        step = np.finfo(coarse).eps if coarse.kind == "f" else 0
        sizes = (np.abs(x).max(initial=0, where=np.isfinite(x)) for x in expected)
        noises = [noise + step * size for noise, size in zip(noises, sizes, strict=True)]
    faults = enumerate(map(edges.fault, expected, actual, noises, exact))
    return next((f"output {index}: {fault}" for index, fault in faults if fault), None)
