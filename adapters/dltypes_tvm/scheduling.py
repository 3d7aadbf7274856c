"""Order the loops of matrix products and convolutions. Nothing is tuned."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from tvm import s_tir, tirx

SUMMED = "summed"


def scheduled(module: Any) -> Any:
    for name, function in list(module.functions.items()):
        if isinstance(function, tirx.PrimFunc):
            with suppress(s_tir.ScheduleError):  # A kernel of scalars has no loops to look up.
                module[name] = _reordered(function)
    return module


def _reordered(function: Any) -> Any:
    """With the result's last axis innermost, LLVM can use vectors and each sum keeps its order."""
    schedule = s_tir.Schedule(function)
    blocks = schedule.get_child_blocks(schedule.get_sblock("root"))
    for block in (block for block in blocks if schedule.get(block).name_hint == SUMMED):
        axes, loops = schedule.get(block).iter_vars, schedule.get_loops(block)
        kept = sum(axis.iter_type == tirx.IterVar.DataPar for axis in axes)
        if len(axes) == len(loops) and 0 < kept < len(loops):
            schedule.reorder(*loops[kept:], loops[kept - 1])
            schedule.decompose_reduction(block, loops[kept])
    return schedule.mod["main"].without_attr("global_symbol")
