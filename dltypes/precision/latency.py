"""Time models in ONNX Runtime, on this machine and as their users would run them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from dltypes.errors import RunError
from dltypes.precision.runner import Runner
from dltypes.protocols import Feeds
from dltypes.protocols.precision import Batch
from dltypes.system.progress import progress

# Below this, the cost of a call hides that of the ops, and it is too noisy to decide anything.
MEASURABLE_SECONDS = 2e-3
# One model is clearly slower than another if it takes this many times as long.
CLEARLY = 1.1
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 3, 30, 2.0
_PAST, _PRESENT = "past_key_values.", "present."


class Latencies(NamedTuple):
    """Each is the fastest of several runs. `basis` says on what."""

    seconds: Sequence[float]
    basis: str


def latencies(models: Sequence[ir.Model], batches: Sequence[Batch]) -> Latencies:
    """The models run in turns, so that all meet the same load."""
    progress("measuring its latency")
    runs = [Runner(model, fused=True) for model in models]
    count = batches[0].count
    feeds, basis = batches[0].load(), f"a batch of {count}" if count > 1 else "one sample"
    with suppress(RunError):
        if step := _decoding_step(feeds, runs[0]):
            runs[0](step)
            feeds, basis = step, "a decoding step"
    fastest, began = [float("inf")] * len(runs), time.perf_counter()
    for round in range(_MOST_ROUNDS):
        for index, run in enumerate(runs):
            start = time.perf_counter()
            run(feeds)
            fastest[index] = min(fastest[index], time.perf_counter() - start)
        if round >= _FEWEST_ROUNDS and time.perf_counter() - began > _SECONDS:
            break
    return Latencies(fastest, basis)


def _decoding_step(feeds: Feeds, run: Runner) -> Feeds | None:
    """One more token for the first row, if this is a decoder that takes the cache that it gives."""
    names = {name: name.replace(_PAST, _PRESENT, 1) for name in feeds if name.startswith(_PAST)}
    if not names or "input_ids" not in feeds:
        return None
    step = {name: x[:1] if x.ndim else x for name, x in feeds.items()}
    outputs = run(step)
    step |= {past: outputs[present] for past, present in names.items() if present in outputs}
    step["input_ids"] = step["input_ids"][..., -1:]
    if "position_ids" in step:
        step["position_ids"] = step["position_ids"][..., -1:] + 1
    if (mask := step.get("attention_mask")) is not None:
        step["attention_mask"] = np.concatenate([mask, np.ones_like(mask[..., -1:])], -1)
    return step
