"""`--key`: one subtree of a checkpoint, named as the start of its tensors' names."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from dltypes.errors import UsageError, did_you_mean, listing
from dltypes.formats.checkpoint import Checkpoint, Weight
from dltypes.formats.quantized import Quantized

# TensorFlow joins names with a slash.
_SEPARATORS = "./"


def under_key(name: str, key: str) -> str | None:
    """The name within the subtree, if it is in there."""
    prefixes = (key + separator for separator in _SEPARATORS)
    return next((name[len(prefix) :] for prefix in prefixes if name.startswith(prefix)), None)


def no_subtree(key: str, names: Iterable[str]) -> UsageError:
    names = list(names)
    keys = dict.fromkeys(
        name[:end] for name in names for end, mark in enumerate(name) if mark in _SEPARATORS
    )
    top = [each for each in keys if set(each).isdisjoint(_SEPARATORS)]
    choices = f"it has {listing(top)}" if top else "leave it out, since nothing is nested"
    if key in names:
        return UsageError(f"--key {key} is one tensor, not a subtree", choices)
    return UsageError(f"--key {key} has no tensors under it", did_you_mean(key, keys, choices))


def flat_subtree(checkpoint: Checkpoint, key: str) -> Checkpoint:
    """For a format that stores names, and no nesting."""
    by_name = {weight.name: weight for weight in checkpoint.weights}
    stored_as = {name: name for name in by_name} | dict(checkpoint.aliases)
    weights: dict[str, Weight] = {}
    aliases = {}
    for name, stored in stored_as.items():
        if (inner := under_key(name, key)) is None:
            continue
        if stored in weights:
            aliases[inner] = weights[stored].name
        else:  # Also a tied tensor that is stored outside the subtree.
            weights[stored] = replace(by_name[stored], name=inner)
    if not weights:
        raise no_subtree(key, stored_as)
    return replace(
        checkpoint,
        weights=list(weights.values()),
        aliases=aliases,
        skipped=within(checkpoint.skipped, key),
        members={
            inner: member
            for name, member in checkpoint.members.items()
            if (inner := under_key(name, key))
        },
    )


def quantized_under(quantized: Quantized, key: str) -> Quantized:
    renamed = ((under_key(weight.name, key), weight) for weight in quantized.weights)
    unknown = {under_key(name, key): scales for name, scales in quantized.unknown.items()}
    is_elsewhere = quantized.unknown and not any(unknown)
    return Quantized(
        [replace(weight, name=name) for name, weight in renamed if name],
        within(quantized.spare, key),
        [f for f in quantized.findings if not (is_elsewhere and f.code == "unknown-scheme")],
        {name: within(scales, key) for name, scales in unknown.items() if name},
        prefix=len(key) + 1,
    )


def within(names: Iterable[str], key: str) -> list[str]:
    return [inner for name in names if (inner := under_key(name, key))]
