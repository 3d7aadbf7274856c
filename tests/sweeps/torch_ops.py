"""Export torch's own samples of its ops, and run them in ONNX Runtime on edge values."""

import copy
import random
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

from dltypes.errors import RunError, root_cause
from dltypes.ir.workarounds import apply_workarounds
from dltypes.verify.compare import largest
from dltypes_onnx.sessions import silent_options
from dltypes_torch.export import export_program
from dltypes_torch.export.mistranslated import mistranslated_ops
from dltypes_torch.export.torchscript import export_as_it_is, export_script
from dltypes_torch.isolation import quietly
from tests.sweeps import edges


def _with_aliases(op):
    """The exporter translates some aliases apart from their ops."""
    yield op
    for alias in op.aliases:
        twin = copy.copy(op)
        twin.name, twin.op = alias.name, alias.op
        yield twin


OPS = {
    ".".join(filter(None, (op.name, op.variant_test_name))): op
    for entry in op_db
    for op in _with_aliases(entry)
}
MISTRANSLATED = "the older exporter gets it wrong"
_MAX_VALUES = 20_000
# How many of torch's samples are taken in each dtype.
_COUNTS = {"float32": 6, "int64": 2, "float64": 1, "float16": 1, "int32": 1, "uint8": 1, "bool": 1}

# Only their dtypes and shapes can be compared here.
_UNINITIALIZED = {name for name in OPS if "empty" in name}
_RANDOM = re.compile("Bernoulli|Dropout|Multinomial|Random")
# Which of several equal values they point to is left open.
_UNSTABLE = ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode", "max_pool")

# Every value is a sum over a whole window, so it is as exact as the largest is.
_MIXING = re.compile(r"fft|stft|interpolate|upsample|grid_sampl|det$")
# ONNX holds their epsilon in float32, and torch too subtracts their mean only after scaling.
_NORMALIZING = re.compile("layer_norm|batch_norm|group_norm|instance_norm")
# torch's own formula cancels, and leaves the rounding of the input.
_CANCELLING = re.compile("tanhshrink|gelu")
# The sum is rounded near 1, so its logarithm is exact only in absolute terms, in torch too.
_LOG_OF_A_SUM = re.compile("log_softmax|logsumexp")
_NOT_FINITE = ("inf", "-inf", "nan")
# The kinds of values on which torch does not agree with itself.
_LEFT_OPEN = {
    # An infinity may meet a weight of 0, or its opposite, by the order of the sum.
    _MIXING.pattern: _NOT_FINITE,
    # Its kernels differ in whether what a causal mask hides is read.
    "attention": _NOT_FINITE,
    # Its kernel passes over a NaN, and its tracer does not.
    "multi(label)?_margin_loss": _NOT_FINITE,
    # Its maximum keeps a NaN only where that comes first.
    "embedding_bag": _NOT_FINITE,
    # So far outside the picture, the nearest pixel is decided by rounding.
    "grid_sample$": ("large",),
    # Its chunked form multiplies an ignored row by 0, and its traced form leaves it out.
    "linear_cross_entropy": _NOT_FINITE,
    # Several NaNs have no order.
    "max_pool2d_with_indices_backward|^unique$": ("nan",),
    # Its vectorized kernel overflows from 89 on, and the plain one from 90.
    "^sinh$": ("negative",),
    # It makes floats of them at another step.
    "triplet_margin": ("2^24",),
}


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

    def forward(self, *tensors):
        given = iter(tensors)
        results = (case.results([next(given) for _ in case.tensors]) for case in self.cases)
        return tuple(x.clone() for own in results for x in own)


def as_program(module, examples):
    return export_program(_traced(torch.export.export, module, examples)).model


def as_script(module, examples, export=export_script):
    script = _traced(partial(torch.jit.trace, check_trace=False), module, examples)
    return export(script, examples, {f"x{i}": {} for i in range(len(examples))})


def by_the_older_exporter(module, examples):
    def export(script, *rest):
        with mistranslated_ops(script) as wrong:
            model = export_as_it_is(script, *rest)
        if wrong:
            raise RunError(MISTRANSLATED)
        return model

    return as_script(module, examples, export)


def _traced(trace, module, examples):
    try:
        with quietly():
            return trace(module, examples)
    except Exception as error:
        raise RunError(f"torch cannot trace it: {root_cause(error)}") from error


def swept(name):
    """An op that is refused in its first dtype is not tried in the others: a refusal is slow."""
    groups = [cases for each in _COUNTS.items() if (cases := cases_of(name, *each))]
    first = sweep(groups[0]) if groups else []
    if first and all(case.refusal for case in first):
        return first
    return first + sweep([case for cases in groups[1:] for case in cases])


def swept_as_script(name):
    """The older exporter is quick, so it gets more samples. It crashes on some empty examples,
    which a conversion does not make."""
    cases = [case for dtype, n in _COUNTS.items() for case in cases_of(name, dtype, 3 * n)]
    cases = sweep([c for c in cases if all(x.numel() for x in c.tensors)], by_the_older_exporter)
    again = [replace(case, refusal=None) for case in cases if case.refusal == MISTRANSLATED]
    return [case for case in cases if case.refusal != MISTRANSLATED] + sweep(again, as_script)


def sweep(cases, export=as_program):
    """Fills in each case's refusal or faults, and returns those that torch itself runs."""
    runnable = [case for case in cases if _results(case, [x.numpy() for x in case.tensors])]
    for case, graph in _exported(runnable, export):
        model = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
        options = silent_options()
        options.intra_op_num_threads = 1
        try:
            session = onnxruntime.InferenceSession(model, options)
        except Exception as error:
            case.refusal = f"ONNX Runtime cannot load it: {root_cause(error)}"
        else:
            is_drawn = case.op in _UNINITIALIZED or any(_RANDOM.match(n.op_type) for n in graph)
            _compare(case, session, is_drawn)
    return runnable


def _results(case, arrays):
    try:
        return case.run(arrays)
    except Exception:
        return None


def _exported(cases, export):
    """Each case with a graph of its own. One export serves many, since each takes a second."""
    if not cases:
        return
    try:
        model = _export(cases, export)
    except RunError as error:
        yield from _exported_apart(cases, export, error)
        return
    inputs, outputs = iter(model.graph.inputs), iter(model.graph.outputs)
    for case in cases:
        count = len(case.run([x.numpy() for x in case.tensors]))
        own = [next(inputs) for _ in case.tensors], [next(outputs) for _ in range(count)]
        yield case, ir.convenience.extract(model.graph, *own)


def _exported_apart(cases, export, error):
    is_one_use = len({(case.op, case.dtype) for case in cases}) == 1
    if len(cases) == 1 or (is_one_use and _is_named(cases[0].op, error)):
        for case in cases:
            case.refusal = error.message
        return
    for key in (lambda case: case.op, lambda case: case.dtype, lambda case: cases.index(case) % 2):
        if len(names := dict.fromkeys(map(key, cases))) > 1:
            break
    for name in names:
        yield from _exported([case for case in cases if key(case) == name], export)


def _is_named(op, error):
    """Whether it is the op itself that has no translation. The message does not say which overload
    it is, and those in a namespace have only one."""
    name = op.replace(".", "_")
    is_missing = "." in op and f".{name}` has no translation" in error.message
    return is_missing or f"::{name}' to ONNX" in error.message


def _export(cases, export):
    model = export(_Together(cases), tuple(x.clone() for case in cases for x in case.tensors))
    apply_workarounds(model)
    return model


def _compare(case, session, is_drawn):
    own = [x.numpy() for x in case.tensors]
    fitting = edges.FLOAT_KINDS if case.dtype.startswith("float") else edges.WHOLE_KINDS
    left_open = [kinds for ops, kinds in _LEFT_OPEN.items() if re.search(ops, case.op)]
    fitting = [kind for kind in fitting if not any(kind in kinds for kinds in left_open)]
    names = [port.name for port in session.get_inputs()]
    for kind in ("its own", *(fitting if case.free and not is_drawn else ())):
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
    noises = [noise + _floor(case, arrays, x) for noise, x in zip(noises, expected, strict=True)]
    faults = enumerate(map(edges.fault, expected, actual, noises, exact))
    return next((f"output {index}: {fault}" for index, fault in faults if fault), None)


def _floor(case, arrays, result):
    """The rounding that is not relative to each value of the result."""
    if result.dtype.kind != "f":
        return 0
    if _CANCELLING.search(case.op):
        return np.finfo(result.dtype).eps * np.nan_to_num(np.abs(arrays[0]), posinf=0)
    if _LOG_OF_A_SUM.search(case.op):
        return np.finfo(result.dtype).eps
    if _NORMALIZING.search(case.op):
        return np.finfo(np.float32).eps * max(map(largest, (result, arrays[0])))
    return np.finfo(result.dtype).eps * largest(result) if _MIXING.search(case.op) else 0
