"""Run the real op in every cell of a mode, in a child process, and compare it with the rules."""

from __future__ import annotations

import itertools
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from dltypes.core.device import parse_device
from dltypes.core.dtype import HALVES, DType
from dltypes.errors import RunError, root_cause
from dltypes.exchange.converter import convert
from dltypes.exchange.specs import dtype as dtype_of
from dltypes.promotion import rules
from dltypes.promotion.operands import COVERED, FLOAT32, Operand, Outcome, Refusal, number
from dltypes.promotion.ops import OPS, arity, expression
from dltypes.promotion.rules import framework_of
from dltypes.promotion.rules.jax import WIDEST
from dltypes.promotion.rules.mixed import POLICIES
from dltypes.promotion.rules.parts import SUMS
from dltypes.protocols import Array, registry
from dltypes.protocols.audit import PromotionProbe
from dltypes.system import packages
from dltypes.system.progress import progress
from dltypes.system.worker import Worker

# Of each kind, inside and outside each range. No integer wraps to 0, which a division would refuse.
NUMBERS = (True, 2, -2, 200, 70_003, 3_000_000_003, 2**40 + 3, 0.5, -1e9, 2j)
_NEEDS = {
    **{name: (name,) for name in ("numpy", "torch", "jax", "tensorflow")},
    "keras": ("keras", "tensorflow"),
    "onnx": ("onnx", "onnxruntime"),
}


class Cell(NamedTuple):
    op: str
    operands: tuple[Operand, ...]
    mixed: DType | None = None

    def __str__(self) -> str:
        under = f" under mixed {self.mixed}" if self.mixed else ""
        return expression(self.op, *self.operands) + under


@dataclass(frozen=True)
class Mismatch:
    cell: str
    rules: str
    real: str


@dataclass(frozen=True)
class Probed:
    """`skipped` counts the cells that were not run because they abort the process."""

    mode: str
    cells: int
    skipped: int
    mismatches: tuple[Mismatch, ...]
    # Why the probe could not be finished, if it could not.
    problem: str | None = None


def modes_to_probe(named: Sequence[str], device: str) -> list[str]:
    """Those that are named, or all that are installed and could use the device."""
    for mode in map(rules.find_mode, named):
        packages.require(_NEEDS[framework_of(mode)], f"probing {mode}")
    is_cpu = parse_device(device).kind == "cpu"
    return list(dict.fromkeys(named)) or [
        mode
        for mode in rules.RULES
        if all(map(packages.is_usable, _NEEDS[framework_of(mode)])) and (is_cpu or mode != "numpy")
    ]


def cells(mode: str, device: str = "cpu") -> Iterator[Cell]:
    pool = [Operand(dtype, form) for form in ("tensor", "0-d", "numpy") for dtype in COVERED]
    if framework_of(mode) == "jax":
        weak = [rules.held(mode, dtype) for dtype in WIDEST.values()]
        pool += [Operand(dtype, form, True) for form in ("tensor", "0-d") for dtype in weak]
    pool += map(number, NUMBERS)
    for mixed in (None, *HALVES) if _policy_mode(mode, device) in POLICIES else (None,):
        near = [o for o in pool if not mixed or o.dtype.kind == "floating" or o.dtype.bits == 32]
        for op in OPS:
            for operands in itertools.product(near, repeat=arity(op)):
                is_no_length = op == "arange" and operands[0].value not in (2, 0.5)
                if not is_no_length and not rules.uncovered(op, operands, mixed):
                    yield Cell(op, operands, mixed)


def probe(mode: str, device: str = "cpu", sample: int | None = None) -> Probed:
    """With `sample`, at most that many cells of each op, chosen with a fixed seed."""
    batches = [list(batch) for _, batch in itertools.groupby(cells(mode, device), _op_and_policy)]
    if sample:
        batches = [random.Random(0).sample(batch, min(sample, len(batch))) for batch in batches]
    compared, skipped, problem = 0, 0, None
    mismatches: list[Mismatch] = []
    with Worker(mode) as worker:
        try:
            worker.call(enter, mode, device)
            for batch in batches:
                progress(f"probing {batch[0].op} in {mode}")
                stated = {cell: _stated(mode, device, cell) for cell in batch}
                safe = [cell for cell in batch if not getattr(stated[cell], "aborts", False)]
                real = worker.call(run_cells, mode, safe)
                compared, skipped = compared + len(safe), skipped + len(batch) - len(safe)
                mismatches += [
                    Mismatch(str(cell), describe(stated[cell]), describe(found))
                    for cell, found in zip(safe, real, strict=True)
                    if _visible(stated[cell]) != _visible(found)
                ]
        except RunError as error:
            problem = f"stopped: {error.message}"
    return Probed(mode, compared, skipped, tuple(mismatches), problem)


def _op_and_policy(cell: Cell) -> object:
    return cell.op, cell.mixed


def _policy_mode(mode: str, device: str) -> str:
    return "torch-cuda" if mode == "torch" and parse_device(device).kind == "cuda" else mode


def _stated(mode: str, device: str, cell: Cell) -> Outcome | Refusal:
    return rules.outcome(_policy_mode(mode, device) if cell.mixed else mode, *cell)


def _visible(result: Outcome | Refusal) -> object:
    return (result.dtype, result.weak, result.accumulator) if isinstance(result, Outcome) else None


def describe(result: Outcome | Refusal) -> str:
    if isinstance(result, Refusal):
        return f"refused: {result.reason}"
    summed = f", summed in {result.accumulator}" if result.accumulator else ""
    return f"{'weak-' if result.weak else ''}{result.dtype}{summed}"


def enter(mode: str, device: str) -> None:
    """In a child process only: a mode is global state."""
    warnings.simplefilter("ignore")
    np.seterr(all="ignore")
    _adapter(mode).enter(mode, "cpu" if parse_device(device).kind == "cpu" else device)


def run_cells(mode: str, batch: Sequence[Cell]) -> list[Outcome | Refusal]:
    return [_run(mode, cell) for cell in batch]


@cache
def _adapter(mode: str) -> PromotionProbe:
    return registry.adapter(framework_of(mode)).probe()


def _run(mode: str, cell: Cell) -> Outcome | Refusal:
    # True, 1 and 1.0 are equal, so a number is not looked up in a cache.
    natives = [o.value if o.form == "python" else _twos(mode, cell.op, o) for o in cell.operands]
    try:
        result, weak = _adapter(mode).run(cell.op, natives, cell.mixed)
    except Exception as error:
        return Refusal(root_cause(error))
    dtype = dtype_of(result)
    is_sum = cell.op in SUMS and dtype in HALVES and mode != "onnx"
    weak = weak and dtype.kind != "bool"  # A weak bool promotes as any other.
    return Outcome(dtype, dtype, weak, _accumulator(mode, cell.op, dtype) if is_sum else None)


@cache
def _twos(mode: str, op: str, operand: Operand) -> Any:
    rank = 3 if OPS[op] == "layer" else 2 if op == "matmul" else int(operand.form == "tensor")
    return _native(mode, operand, np.full((2,) * rank, 2).astype(operand.dtype.to("numpy")))


def _native(mode: str, operand: Operand, array: Array) -> Any:
    if operand.is_tensor:
        return _adapter(mode).tensor(array, operand.weak)
    return array.item() if operand.form == "python" else array[()]


def _accumulator(mode: str, op: str, dtype: DType) -> DType:
    """Integers whose partial sums are exact in float32, and not in 16 bits. They add up to 0."""
    adapter = _adapter(mode)
    halves = np.random.default_rng(0).integers(0, 256, (2, 8, 512))
    halves[1] = -np.sort(halves[0])
    rows = np.concatenate(halves, axis=1).astype(dtype.to("numpy"))
    for axis, array in ((1, rows), (0, rows.T.copy())):
        sums = convert(adapter.function(op)(adapter.tensor(array, False), axis=axis), "numpy")
        if (sums.take(-1, axis) if sums.ndim == 2 else sums).astype(np.float32).any():
            return dtype
    return FLOAT32
