"""Have the layers of both sides searched, and put what that finds into words."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

from dltypes.comparing.layers.task import Outcome, Task, run
from dltypes.comparing.measures import relative_error
from dltypes.comparing.outputs import Failure
from dltypes.comparing.pairing import Pairing
from dltypes.comparing.request import Request
from dltypes.comparing.sides import OnnxSide, Runtime, Side
from dltypes.core.differences import Fault, LayerError, Place
from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.errors import FileError, RunError
from dltypes.protocols import Feeds
from dltypes.system import debug
from dltypes.system.scratch import temporary_folder

_FIXES = {
    "weight": "export again from the same checkpoint, and check how that weight is loaded",
    "attribute": "give that layer the same settings in both, and export again",
    "op": "write that step in the same ops in both, and export again",
}
_MIN_WEIGHT = 1 << 8
# The graphs show the difference if they have at least this share of it.
_SHOWN = 0.1


def locate(
    request: Request,
    sides: Sequence[Side],
    pairing: Pairing,
    feeds: Feeds,
    failure: Failure | None,
    runtime: Runtime,
) -> tuple[Outcome | None, list[Finding]]:
    """Without a failure, this only measures the layers."""
    try:
        graphs = [side.graph for side in sides]
        for side in sides:
            side.close()
        runtime.worker.close()  # A new process has none of the sessions' memory.
        with temporary_folder() as scratch:
            task = Task(
                [side.label for side in sides],
                graphs,
                [feeds, pairing.feeds_for_b(feeds)],
                [list(side.signature.outputs) for side in sides],
                pairing.inputs,
                pairing.outputs,
                failure.outputs[:1] if failure else (),
                [dtype for side in sides for dtype in _weight_dtypes(side)],
                scratch,
                request.reduce_into if failure else None,
            )
            outcome = runtime.worker.call(run, task)
    except (RunError, FileError) as error:
        debug.show_traceback(error)
        message = f"the layers were not compared, since {error.message}"
        return None, [Finding("not-located", message, "compare smaller parts of the two models")]
    return outcome, list(_findings(outcome, sides, failure)) if failure else []


def _weight_dtypes(side: Side) -> set[DType]:
    """An ONNX graph shows its own."""
    specs = () if isinstance(side, OnnxSide) else side.signature.parameters.values()
    return {x.dtype for x in specs if x.dtype and math.prod(x.sizes or ()) >= _MIN_WEIGHT}


def _findings(outcome: Outcome, sides: Sequence[Side], failure: Failure) -> Iterator[Finding]:
    labels, first = [side.label for side in sides], failure.outputs[0]
    own, (stepped,) = (failure.case.expected[first], failure.actual[first]), outcome.results
    whole = relative_error(*own)
    strays = list(map(relative_error, own, stepped))
    if relative_error(*stepped) < _SHOWN * min(whole, 1):
        side = sides[strays[1] >= strays[0]]
        message = f"run node by node, the two graphs agree; {_strays(side)}"
        hint = "try it with its runtime's optimizations turned off, and in a newer release"
        yield Finding("not-located", message, hint)
        return
    for number, fault in enumerate(outcome.faults):
        yield _fault(fault, labels, number, not outcome.is_whole and fault is outcome.faults[-1])
    if outcome.not_reduced:
        message = f"the layer was not written out, since {outcome.not_reduced}"
        yield Finding("not-located", message, "look at the named nodes in the files themselves")
    if outcome.faults:
        return
    if outcome.is_whole and outcome.layers:
        yield _rounding(outcome, labels)
    else:
        message = "the graphs have too few tensors in common to name a layer"
        yield Finding("not-located", message, "compare smaller parts of the two models")


def _strays(side: Side) -> str:
    if isinstance(side, OnnxSide):
        return f"{side.label} gives other results only when ONNX Runtime optimizes it as a whole"
    return f"{side.label} gives other results in its own runtime than its graph does"


def _fault(fault: Fault, labels: Sequence[str], number: int, is_cut_short: bool) -> Finding:
    start = "they part again" if number else "they first part"
    size = f"by {fault.own_error:.2g}" if fault.own_error < math.inf else "wholly"
    message = f"{start} {_at(fault.a, fault.b)}, which differs {size} on the same inputs: "
    more = "; later layers differ too, and were not examined" if is_cut_short else ""
    return _placed(
        "layer-differs", message + fault.detail + more, _FIXES[fault.cause], fault, labels
    )


def _rounding(outcome: Outcome, labels: Sequence[str]) -> Finding:
    layers = outcome.layers
    worst = max(layers, key=lambda layer: layer.own_error)
    message = (
        f"no layer shows a fault: on the same inputs, each of {len(layers):,} differs only by "
        f"{outcome.precision} rounding, and by {worst.own_error:.2g} at most"
    )
    hint = "allow the difference, or compute that layer in a wider dtype"
    if outcome.precision != "float32":
        return _placed("rounding-grows", f"{message}, {_at(worst.a, worst.b)}", hint, worst, labels)
    # Below the tolerance, a step from nothing to one bit would count as the steepest.
    before = [outcome.tolerance / 10, *(layer.error for layer in layers)]
    peaks = list(accumulate(before, max))
    steepest = max(range(len(layers)), key=lambda at: min(layers[at].error, 1) / peaks[at])
    layer = layers[steepest]
    message += f"; the error grows most {_at(layer.a, layer.b)}, to {layer.error:.2g}"
    return _placed("rounding-grows", message, hint, layer, labels)


def _at(a: Place, b: Place) -> str:
    return f"at `{a.module or b.module or a.node}`"


def _placed(
    code: str, message: str, hint: str, layer: Fault | LayerError, labels: Sequence[str]
) -> Finding:
    a, b = layer.a, layer.b
    node = str(a) if str(a) == str(b) else f"{a} ({labels[0]}); {b} ({labels[1]})"
    where = a.module or b.module or a.node
    return Finding(code, message, hint, where, node=node, source=a.source or b.source)
