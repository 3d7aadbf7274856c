"""Choose the dtype of each tensor in a converted checkpoint."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from dltypes.casting import floats
from dltypes.casting.floats import Loss
from dltypes.casting.scales import quantized_weights
from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.errors import UsageError, did_you_mean, listing
from dltypes.formats.checkpoint import Checkpoint, Weight

# Rounding to the coarsest float8 loses an eighth at most, so more than this is underflow.
_MAX_RELATIVE_ERROR = 0.25
_OPTIMIZER_STEP = re.compile(r"(^|\.)state\..+\.step$")
_MAX_GLOBS = 6


@dataclass(frozen=True)
class Kept:
    """A tensor that keeps its dtype, though `--keep` does not name it."""

    name: str
    dtype: DType
    reason: str


@dataclass(frozen=True)
class Plan:
    cast: frozenset[str] = frozenset()
    kept: tuple[Kept, ...] = ()
    refusal: Finding | None = None


def plan_cast(source: Checkpoint, dtype: DType, keep: Sequence[str]) -> Plan:
    by_name = {weight.name: weight for weight in source.weights}
    tensors = by_name | {alias: by_name[name] for alias, name in source.aliases.items()}
    spared = _matching(keep, tensors)
    changed = [
        weight
        for weight in source.weights
        if floats.is_castable(weight.dtype) and weight.dtype is not dtype
        if weight.name not in spared
    ]
    # torch leaves it alone too: bfloat16 cannot count beyond 256.
    kept = [
        Kept(weight.name, weight.dtype, "it counts an optimizer's steps")
        for weight in changed
        if _OPTIMIZER_STEP.search(weight.name) and math.prod(weight.shape) == 1
    ]
    cast = frozenset(weight.name for weight in changed) - {each.name for each in kept}
    quantized = quantized_weights({**dict.fromkeys(source.elsewhere), **tensors})
    parts = dict.fromkeys(name for codes, scales in quantized.items() for name in (codes, *scales))
    if touched := [name for name in parts if name in tensors and tensors[name].name in cast]:
        return Plan(refusal=_refusal(quantized, touched))
    kept += [
        Kept(name, tensors[name].dtype, "it is quantized")
        for name in quantized
        if name in by_name and name not in spared and by_name[name].dtype is not dtype
    ]
    return Plan(cast, tuple(kept))


def destroyed(weight: Weight, dtype: DType, loss: Loss) -> Kept | None:
    """Why the tensor is to keep its dtype, if the cast that was tried left too little of it."""
    if loss.underflowed > loss.nonzero:
        share = f"{loss.underflowed:,} of its {math.prod(weight.shape):,} values"
        return Kept(weight.name, weight.dtype, f"{dtype} would turn {share} into 0")
    # What overflows was clamped at the user's wish.
    if loss.relative_error > _MAX_RELATIVE_ERROR and not loss.overflowed:
        reason = f"{dtype} would give it a relative error of {loss.relative_error:.2f}"
        return Kept(weight.name, weight.dtype, reason)
    return None


def _matching(patterns: Sequence[str], tensors: Mapping[str, Weight]) -> set[str]:
    """The names under which the matching tensors are stored."""
    found = set()
    for pattern in patterns:
        matches = {w.name for n, w in tensors.items() if n == pattern or fnmatchcase(n, pattern)}
        if not matches:
            hint = did_you_mean(pattern, tensors, "a pattern must match a whole name: '*norm*'")
            raise UsageError(f"--keep {pattern} matches no tensor", hint)
        found |= matches
    return found


def _refusal(quantized: Mapping[str, Sequence[str]], touched: Sequence[str]) -> Finding:
    weight, scales = next(item for item in quantized.items() if touched[0] in (item[0], *item[1]))
    others = f", as are {len(quantized) - 1:,} more" if len(quantized) > 1 else ""
    message = (
        f"`{weight}` is quantized{others}: it has its values only together with "
        f"{listing(scales, 3)}, and a cast does not decode it"
    )
    hint = (
        "leave out --dtype, dequantize it with the library that made it, "
        f"or cast only the rest with {_keep_options(touched)}"
    )
    return Finding("quantized-weight", message, hint, weight)


def _keep_options(names: Iterable[str]) -> str:
    globs = dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names)
    if len(globs) > _MAX_GLOBS:
        return "--keep for these weights and their scales"
    return " ".join(f"--keep '{pattern}'" for pattern in globs)
