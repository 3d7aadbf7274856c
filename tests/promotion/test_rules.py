"""The rules against the real ops. Each mode runs in a process of its own."""

import json
import random
from collections import Counter
from dataclasses import astuple

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from dltypes import convert, dtype
from dltypes.core.dtype import HALVES
from dltypes.errors import RunError
from dltypes.promotion import probing, rules, witness
from dltypes.promotion.operands import COVERED, Operand, Outcome, Refusal, number
from dltypes.promotion.ops import OPS
from dltypes.promotion.rules.onnx import constant_dtype
from dltypes.promotion.values import predicted, widened
from dltypes.system.worker import Worker
from dltypes_torch import probe as torch_probe
from tests.support.releases import at_least

# Each JAX process spends half a minute compiling.
MODES = [pytest.param(m, marks=[pytest.mark.full] * m.startswith("jax-")) for m in rules.RULES]
# TensorFlow's other modes run the same kernels, so only their rules are in every run.
KERNELS = [
    pytest.param(mode, marks=[pytest.mark.full] * ("-" in mode or mode == "keras"))
    for mode in rules.RULES
]
# For the slow modes. The test of `doctor` runs every cell of NumPy.
CELLS_PER_OP = {"jax": 6, "keras": 30, "tensorflow-numpy": 30}
# The docs say in which ops an older NumPy departs from the rules.
IS_OLD_NUMPY = np.lib.NumpyVersion(np.__version__) < "2.4.0"


def is_known_of_an_older_release(mode, cell, stated, real):
    """The other departures that the docs list. `stated` and `real` are as `describe` gives them."""
    if mode.startswith("torch") and not at_least("torch", "2.13"):
        is_unsigned = stated in ("uint16", "uint32", "uint64")
        return cell.startswith("where(") and is_unsigned and '"where_cpu" not implemented' in real
    if mode.startswith("jax") and not at_least("jax", "0.10"):
        return " // " in cell and stated == f"weak-{real}" and real.startswith("float")
    if mode == "onnx" and not at_least("onnxruntime", "1.24"):  # TopK takes it from opset 24.
        return "bfloat16" in cell and cell.startswith("argsort(") and "unsupported type" in real
    return False


@pytest.mark.parametrize("mode", MODES)
def test_the_rules_equal_the_real_op(mode, sample_size):
    sample = sample_size(CELLS_PER_OP.get(mode, 100), None)
    probed = probing.probe(mode, sample=sample)
    changed = ("**", "floor(", "ceil(") if mode == "numpy" and IS_OLD_NUMPY else ()
    mismatches = [m for m in probed.mismatches if not any(op in m.cell for op in changed)]
    mismatches = [m for m in mismatches if not is_known_of_an_older_release(mode, *astuple(m))]
    assert (probed.problem, mismatches) == (None, [])
    sizes = Counter((cell.op, cell.mixed) for cell in probing.cells(mode)).values()
    assert probed.cells + probed.skipped == sum(min(n, sample or n) for n in sizes)
    assert sample or probed.cells > 50_000


def divides_an_integer_by_zero(cell):
    """A number takes the tensor's dtype in ONNX, and may wrap to 0 in it."""
    if cell.op not in ("divide", "floor_divide", "remainder") or cell.operands[1].is_tensor:
        return False
    divisor = cell.operands[1]
    held = constant_dtype(divisor, cell.operands)
    with np.errstate(all="ignore"):
        return held.kind == "integer" and np.array(divisor.value).astype(held.name) == 0


@pytest.mark.parametrize("mode", [mode for mode in KERNELS if "jax" not in mode.values[0]])
def test_the_rules_hold_for_numbers_that_kernels_single_out(mode):
    numbers = [number(value) for value in (False, 0, 1, 256, 1.0, 1e39, float("inf"))]
    pairs = [(Operand(kind), n)[::step] for kind in COVERED for n in numbers for step in (1, -1)]
    cells = [
        probing.Cell(op, operands)
        for op in "multiply divide floor_divide remainder pow less where sqrt asarray full".split()
        for operands in (*pairs, *zip(numbers))
        if not rules.uncovered(op, operands)
    ]
    if mode == "onnx" and not at_least("onnxruntime", "1.30"):
        cells = [cell for cell in cells if not divides_an_integer_by_zero(cell)]
        with Worker(mode) as worker, pytest.raises(RunError, match="SIGFPE"):  # As 1.22 does.
            by_zero = probing.Cell("divide", (Operand(dtype("int32")), number(0)))
            worker.call(probing.run_cells, mode, [by_zero])
    with Worker(mode) as worker:
        worker.call(probing.enter, mode, "cpu")
        real = worker.call(probing.run_cells, mode, cells)
    wrong = []
    for cell, theirs in zip(cells, real, strict=True):
        ours = rules.outcome(mode, *cell)
        if getattr(ours, "dtype", None) is not getattr(theirs, "dtype", None):
            wrong.append((str(cell), probing.describe(ours), probing.describe(theirs)))
    assert [each for each in wrong if not is_known_of_an_older_release(mode, *each)] == []


@pytest.mark.parametrize("mixed", HALVES)
def test_cuda_autocast_agrees_with_torch_on_tensors_that_have_no_device_behind_them(mixed):
    """This runs CUDA's autocast wrappers, and none of its kernels."""
    inputs = (Operand(mixed), Operand(rules.FLOAT32))
    cells = [
        cell
        for cell in probing.cells("torch")
        if cell.mixed is mixed and len(set(cell.operands)) == 1 and cell.operands[0] in inputs
    ]
    needs_a_device = set("asarray nonzero linear conv embedding batch_norm cross_entropy".split())
    if torch.backends.cuda.is_built():  # Such a build asks the device which kernel to take.
        needs_a_device.add("attention")
    wrong, compared = [], set()
    with FakeTensorMode(), torch.device("cuda"), torch.no_grad():
        before = torch.get_autocast_dtype("cuda")
        torch.set_autocast_dtype("cuda", mixed.to("torch"))
        torch.set_autocast_enabled("cuda", True)
        try:
            for op, operands, _ in cells:
                stated = rules.outcome("torch-cuda", op, operands, mixed)
                x = torch.empty(
                    (2,) * (2 + (OPS[op] == "layer")), dtype=operands[0].dtype.to("torch")
                )
                if isinstance(stated, Refusal) or op in needs_a_device:
                    continue
                compared.add(op)
                real = torch_probe.function(op)(*[x] * len(operands)).dtype
                wrong += [(op, x.dtype, real)] * (real != stated.dtype.to("torch"))
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", before)
    assert wrong == []
    assert compared >= rules.POLICIES["torch-cuda"].keys() - needs_a_device


@pytest.mark.parametrize("mode", ["tensorflow", "tensorflow-numpy", "keras"])
def test_a_cell_that_is_said_to_abort_does(mode, sample_size):
    fatal = [c for c in probing.cells(mode) if getattr(rules.outcome(mode, *c), "aborts", False)]
    for cell in random.Random(0).sample(fatal, sample_size(mode == "tensorflow", 4)):
        with Worker(mode) as worker:
            worker.call(probing.enter, mode, "cpu")
            if not at_least("tensorflow", "2.20"):  # 2.19 raises or computes, and goes on.
                assert len(worker.call(probing.run_cells, mode, [cell])) == 1
                continue
            with pytest.raises(RunError, match="SIGABRT"):
                worker.call(probing.run_cells, mode, [cell])
    assert fatal


def run_all(mode, cases):
    results = []
    for op, operands, values in cases:
        # torch takes a factor of one element for a scalar, and has no float8 kernel for those.
        is_doubled = op == "multiply" and any(array.ndim for array in values)
        arrays = [array.repeat(2) if is_doubled and array.ndim else array for array in values]
        given = [probing._native(mode, *pair) for pair in zip(operands, arrays, strict=True)]
        result = np.asarray(convert(probing._adapter(mode).function(op)(*given), "numpy"))
        results.append(result[:1] if is_doubled else result)
    return results


@pytest.fixture(scope="module")
def witnesses(sample_size):
    """For each mode, inputs that `promote` would show, and the result that it would show."""
    by_op = {}
    for cell in probing.cells("numpy"):
        by_op.setdefault(cell.op, []).append(cell.operands)
    found = {mode: [] for mode in rules.RULES}
    for op, cells in by_op.items():
        for operands in random.Random(0).sample(cells, min(len(cells), sample_size(2, 200))):
            outcomes = {mode: rules.outcome(mode, op, operands) for mode in rules.RULES}
            accepted = {mode: o for mode, o in outcomes.items() if isinstance(o, Outcome)}
            if shown := witness.find(op, operands, accepted):
                for mode, result in shown.results.items():
                    found[mode].append(((op, operands, shown.inputs), result))
    return found


@pytest.mark.parametrize("mode", KERNELS)
def test_the_values_of_a_witness_are_the_frameworks_own(mode, witnesses):
    cases, stated = zip(*witnesses[mode], strict=True)
    with Worker(mode) as worker:
        worker.call(probing.enter, mode, "cpu")
        real = worker.call(run_all, mode, cases)
    wrong = []
    for case, ours, theirs in zip(cases, stated, real, strict=True):
        is_rounded_once = case[0] not in ("pow", "exp", "sqrt", "divide", "remainder", "multiply")
        error = 0 if is_rounded_once else 2 * (dtype(ours).eps or 0)
        if not np.allclose(widened(ours), widened(theirs).reshape(ours.shape), error, 0, True):
            wrong.append((case[0], *map(str, case[1]), case[2], ours, theirs))
    assert not wrong, "\n".join(map(str, wrong))


def test_a_product_with_a_bool_in_tensorflow_reads_a_fraction_by_its_side():
    half, true = np.array(0.5, np.float32), np.array([True])
    scalar, tensor = Operand(dtype("float32"), "numpy"), Operand(dtype("bool"))
    for step in (1, -1):
        case = ("multiply", (scalar, tensor)[::step], (half, true)[::step])
        (real,) = run_all("tensorflow", [case])
        stated = predicted("tensorflow", *case, rules.outcome("tensorflow", *case[:2]))
        assert stated.tolist() == real.tolist() == [step == 1]


def test_values_are_predicted_only_where_the_kernel_has_no_say():
    operands = (Operand(COVERED[3]),) * 2
    outcome = rules.outcome("jax", "floor_divide", operands)
    seven, zero = np.int32([7]), np.int32([0])
    assert predicted("jax", "floor_divide", operands, (seven, zero), outcome) is None
    assert predicted("jax", "floor_divide", operands, (-seven, seven - 5), outcome) == -4


def test_doctor_probes_the_frameworks_that_are_named(run):
    result = run("doctor", "--probe", "--framework", "numpy")
    agrees = "numpy  72,285 cells  all as the rules say" in result.stdout
    assert (result.exit_code, "numpy differs in" in result.stdout) == (1 - agrees, not agrees)
    assert agrees or IS_OLD_NUMPY


@pytest.mark.full
def test_doctor_shows_where_a_framework_departs_from_the_rules(run, monkeypatch):
    monkeypatch.setitem(rules.RULES, "numpy", rules.RULES["torch"])
    result = run("doctor", "--probe", "--framework", "numpy", "--format", "json")
    assert result.exit_code == 1
    (probed,) = json.loads(result.stdout)["probes"]
    assert {"cell": "int32 + float16", "rules": "float16", "real": "float64"} in probed[
        "mismatches"
    ]


@pytest.mark.parametrize("mode", ["numpy", "torch", "onnx"])
def test_doctor_does_not_probe_the_cpu_in_place_of_an_absent_device(run, mode):
    result = run("doctor", "--probe", "--framework", mode, "--device", "tpu")
    assert result.exit_code == 2
    assert "tpu" in result.stderr
