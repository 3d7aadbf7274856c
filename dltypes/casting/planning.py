"""Choose the dtype of each tensor in a converted checkpoint."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from dltypes.casting import floats
from dltypes.casting.decoding import Coded
from dltypes.casting.floats import Loss
from dltypes.casting.rules import FLOAT32
from dltypes.core.dtype import DType
from dltypes.core.finding import Finding
from dltypes.errors import UsageError, did_you_mean
from dltypes.formats.checkpoint import Checkpoint, Weight
from dltypes.formats.quantized import COMFY_METADATA, Quantized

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
    """`source` has a float32 tensor in the place of each one that is `decoded`."""

    source: Checkpoint
    cast: frozenset[str] = frozenset()
    decoded: Mapping[str, Coded] = field(default_factory=dict)
    kept: tuple[Kept, ...] = ()
    # The scales of activations and the like, which went with the quantization.
    dropped: Sequence[str] = ()
    # Whether some weight is still quantized.
    is_quantized: bool = False
    refusal: Finding | None = None


def plan_cast(source: Checkpoint, quantized: Quantized, dtype: DType, keep: Sequence[str]) -> Plan:
    if error := next((f for f in quantized.findings if f.severity == "error"), None):
        return Plan(source, refusal=error)
    by_name = {weight.name: weight for weight in source.weights}
    tensors = by_name | {alias: by_name[name] for alias, name in source.aliases.items()}
    stored_as = {w.name: by_name[quantized.parts(w)[0]] for w in quantized.weights}
    spared = _matching(keep, tensors | stored_as)
    decoded = {w.name: w for w in quantized.weights if stored_as[w.name].name not in spared}
    packed = [weight for weight in quantized.weights if weight.name not in decoded]
    spared |= {name for weight in packed for name in quantized.parts(weight)}
    spared |= {*quantized.spare} if packed else set()
    dropped = [name for name in by_name if name in quantized.spare and name not in spared]
    source = _with_decoded(source, quantized, decoded, dropped)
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
    unknown = quantized.unknown
    parts = dict.fromkeys(name for codes, scales in unknown.items() for name in (codes, *scales))
    touched = [name for name in parts if name in tensors and tensors[name].name in cast]
    if quantized.findings and (touched or not keep):
        return Plan(source, refusal=_refusal(quantized.findings[0], touched or list(parts)))
    kept += [
        Kept(name, tensors[name].dtype, "it is quantized")
        for name in unknown
        if name in by_name and name not in spared and by_name[name].dtype is not dtype
    ]
    return Plan(source, cast, decoded, tuple(kept), dropped, bool(packed or quantized.findings))


def _with_decoded(
    source: Checkpoint, quantized: Quantized, decoded: Mapping[str, Coded], dropped: Sequence[str]
) -> Checkpoint:
    if not decoded and not dropped:
        return source
    by_codes = {quantized.parts(weight)[0]: weight for weight in decoded.values()}
    gone = {*dropped, *(name for w in decoded.values() for name in quantized.parts(w)[1:])}

    def plain(stored: Weight) -> Weight:
        weight = by_codes.get(stored.name)
        return (
            replace(stored, name=weight.name, dtype=FLOAT32, shape=weight.shape)
            if weight
            else stored
        )

    def plain_alias(alias: str, name: str) -> tuple[str, str]:
        """`b.qweight: a.qweight` becomes `b.weight: a.weight`."""
        if name not in by_codes or by_codes[name].name == name:
            return alias, name
        leaf = by_codes[name].name.rpartition(".")[2]
        return f"{alias.rpartition('.')[0]}.{leaf}".lstrip("."), by_codes[name].name

    return replace(
        source,
        weights=[plain(weight) for weight in source.weights if weight.name not in gone],
        aliases=dict(plain_alias(*item) for item in source.aliases.items() if item[1] not in gone),
        metadata={key: value for key, value in source.metadata.items() if key != COMFY_METADATA},
        tree=None,
    )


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


def _refusal(unknown: Finding, parts: Sequence[str]) -> Finding:
    hint = f"{unknown.hint}; or leave out --dtype"
    hint += f", or cast only the rest with {_keep_options(parts)}" if parts else ""
    return replace(unknown, code="quantized-weight", hint=hint)


def _keep_options(names: Iterable[str]) -> str:
    globs = dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names)
    if len(globs) > _MAX_GLOBS:
        return "--keep for these weights and their scales"
    return " ".join(f"--keep '{pattern}'" for pattern in globs)
