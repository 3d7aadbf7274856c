"""The mixed-precision search: choose the nodes that can compute in float16 or bfloat16."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from dltypes.core.dtype import DType
from dltypes.ir.dtypes import FLOAT64, dtype_of, dtypes_of, floats
from dltypes.ir.nodes import nodes_of, op_of
from dltypes.precision import block_list, masks
from dltypes.precision.calibration import calibrate
from dltypes.precision.casts import Converter, at_best_opset
from dltypes.precision.evaluation import Candidate, Evaluator
from dltypes.precision.min_cut import with_fewest_casts
from dltypes.precision.options import Narrowing
from dltypes.precision.sensitivity import Sensitivity
from dltypes.precision.upcasting import in_float32, without_no_ops
from dltypes.precision.weights import float_constants
from dltypes.protocols.precision import Batch
from dltypes.system.progress import progress
from dltypes.verify.budget import LEAST_SHARE
from dltypes.verify.fidelity import total

_MAX_ROUNDS = 12
# Within the budget, better outlier rows are worth narrow weights only down to this share of them.
_WORTH = 0.86
# And where some outliers remain, no float32 node, unless the worst row gains this much.
_GAIN = 10
# The share of the budget that clamping the masks may use.
_CLAMPING = 0.1
# A constant with no more values is a setting, such as the scales of a Resize.
_SETTINGS = 16
_BY_WEIGHTS = "weights", "its weights are outputs too, which keep their dtype without --cast-io"
_BY_NODES = "nodes", "no node computes a float"


class MixedPrecisionSearch:
    def __init__(
        self,
        reference: ir.Model,
        narrowing: Narrowing,
        interface: Mapping[str, DType],
        evaluator: Evaluator,
    ) -> None:
        assert narrowing.dtype is not None
        self._dtype, self._keep, self._interface = narrowing.dtype, narrowing.keep, interface
        self._evaluator = evaluator
        self._source = without_no_ops(masks.with_fills_as_constants(reference))
        self._constants = {str(x.name): a for x, a in float_constants(self._source).items()}

    def choose(self, batches: Sequence[Batch], aim: float) -> Candidate:
        dtype, evaluator, budget = self._dtype, self._evaluator, self._evaluator.budget
        huge = masks.find_huge_constants(self._source, dtype)
        clamped = self._harmless_to_clamp(huge.masks, batches)
        wide = masks.clamped(self._source, clamped, masks.MASK_SIZES[dtype.name])
        wide = at_best_opset(without_no_ops(in_float32(wide, (FLOAT64,))), dtype)
        progress("measuring the range of each tensor")
        ranges, converter = calibrate(wide, batches), Converter(wide, dtype)
        blocked = block_list.index_arithmetic(converter, ranges) | converter.unsupported
        blocked |= block_list.out_of_range(converter, ranges, huge)
        blocked |= block_list.kept_by_user(wide, self._keep)
        unreached = {name for name, reason in blocked.items() if reason == block_list.UNREACHED}
        sensitivity, tried = Sensitivity(converter, huge.bounds, evaluator), list[Candidate]()
        counted = _BY_WEIGHTS if _has_weights(wide) else _BY_NODES
        # The narrowest within the budget. The search goes on, to hold its outlier rows too.
        fair: Candidate | None = None
        for _ in range(_MAX_ROUNDS):
            progress(f"running it in {dtype}, with {len(blocked)} nodes in float32")
            kept = with_fewest_casts(converter, blocked)
            model = converter.convert(kept, self._interface, huge.bounds, unreached)
            share = _share(model, dtype)
            if tried and share <= (_WORTH * fair.share if fair else LEAST_SHARE * tried[0].share):
                break
            found = evaluator.each(model, batches)
            fidelity, names = total(found), [*clamped, *self._saturated(model, huge.bounds)]
            tried.append(
                Candidate(
                    wide, model, fidelity, share, ranges, kept, {}, huge.masked, names, *counted
                )
            )
            if (spent := budget.strict.spent(fidelity)) <= aim:
                break
            if fair is None and budget.spent(fidelity) <= aim:
                fair = tried[-1]
            probe = evaluator.hardest(batches, found)
            more = sensitivity.discontinuities(model, probe, kept)
            more = more or sensitivity.sensitive_nodes(probe, kept, spent / aim, bool(fair))
            if not more:
                break
            blocked |= more
            # Each holds a copy of the weights.
            tried[1:] = sorted(tried[1:], key=self._rank)[:1]
        best = min(tried, key=self._rank)
        spent = budget.strict.spent(best.fidelity)
        return fair if fair and spent > max(1, budget.strict.spent(fair.fidelity) / _GAIN) else best

    def _rank(self, candidate: Candidate) -> tuple[float, float]:
        budget = self._evaluator.budget
        return max(budget.spent(candidate.fidelity), 1), budget.strict.spent(candidate.fidelity)

    def _harmless_to_clamp(self, found: Sequence[str], batches: Sequence[Batch]) -> list[str]:
        evaluator, limit = self._evaluator, masks.MASK_SIZES[self._dtype.name]

        def is_harmless(names: list[str]) -> bool:
            model = masks.clamped(self._source, names, limit)
            return evaluator.budget.spent(evaluator.fidelity(model, batches)) <= _CLAMPING

        names = [name for name in found if masks.peak_of(self._constants[name]) > limit]
        progress("trying smaller mask values")
        if names and not is_harmless(names):
            return [name for name in names if len(names) > 1 and is_harmless([name])]
        return names

    def _saturated(self, model: ir.Model, bounds: Sequence[str]) -> Iterator[str]:
        dtype, dtypes = self._dtype, dtypes_of(model)
        for name in bounds:
            is_converted = dtype in (dtypes.get(name), dtypes.get(f"{name}_{dtype}"))
            if is_converted and masks.peak_of(self._constants[name]) > float(dtype.max or 0):
                yield name


def _has_weights(model: ir.Model) -> bool:
    return any(array.size > _SETTINGS for array in float_constants(model).values())


def _share(model: ir.Model, dtype: DType) -> float:
    """Return the share of the weights that have the dtype, or of the nodes if it has no weights."""
    sizes = {x: array.size for x, array in float_constants(model).items()}
    if not _has_weights(model):
        nodes = (node for node in nodes_of(model.graph) if op_of(node) not in ("Cast", "Identity"))
        sizes = {x: 1 for node in nodes for x in floats(node.outputs)}
    converted = sum(size for x, size in sizes.items() if dtype_of(x) is dtype)
    return converted / max(sum(sizes.values()), 1)
