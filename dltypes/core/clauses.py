"""What a contract promises of a model's values: the clauses that no shape can state."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from dltypes.core.ports import Ports
from dltypes.errors import FileError, did_you_mean, excerpt, listing

INDEPENDENT, CAUSAL, PADDING, CACHE = KINDS = "independent", "causal", "padding", "cache"
_EXAMPLES = {
    INDEPENDENT: '["batch"]',
    CAUSAL: '["seq"]',
    PADDING: '{ attention_mask = "seq" }',
    CACHE: '{ "past_key_values.*" = "present.*" }',
}


class Clause(NamedTuple):
    """`key` is a padding's mask, or a cache's inputs. `value` is the dim, or a cache's outputs."""

    kind: str
    value: str
    key: str | None = None

    def __str__(self) -> str:
        return f"{self.kind}({self.value if self.key is None else f'{self.key}, {self.value}'})"


def from_document(document: Mapping[str, Any]) -> tuple[Clause, ...]:
    return tuple(dict.fromkeys(c for kind in KINDS for c in _clauses(kind, document.get(kind))))


def _clauses(kind: str, stated: Any) -> Iterator[Clause]:
    if stated is None:
        return
    pairs: list[tuple[Any, Any]] = [(None, None)]
    if kind in (PADDING, CACHE) and isinstance(stated, dict):
        pairs = list(stated.items())
    elif kind in (INDEPENDENT, CAUSAL) and isinstance(stated, list | str):
        pairs = [(None, dim) for dim in ([stated] if isinstance(stated, str) else stated)]
    for key, value in pairs:
        is_pattern = kind != CACHE or str(key).count("*") == str(value).count("*") <= 1
        if not (isinstance(value, str) and is_pattern):
            raise FileError(f"`{kind}` has the wrong form", f"write `{kind} = {_EXAMPLES[kind]}`")
        yield Clause(kind, value, key)


def to_document(clauses: Iterable[Clause]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for kind, value, key in clauses:
        if key is None:
            document.setdefault(kind, []).append(value)
        else:
            document.setdefault(kind, {})[key] = value
    return document


def cache_pairs(clause: Clause, inputs: Iterable[str]) -> dict[str, str]:
    """Each input that the clause names, with the output that the next step gets for it."""
    head, star, tail = str(clause.key).partition("*")
    if not star:
        return {name: clause.value for name in inputs if name == head}
    rests = {name: name[len(head) :] for name in inputs if name.startswith(head)}
    return {
        name: clause.value.replace("*", rest.removesuffix(tail))
        for name, rest in rests.items()
        if rest.endswith(tail)
    }


def fault_in(clause: Clause, inputs: Ports, outputs: Ports) -> FileError | None:
    """What the clause names, and these ports lack. Ports that are not known lack nothing."""
    if not inputs.known:
        return None
    if clause.kind == CACHE:
        pairs = cache_pairs(clause, inputs)
        if not pairs:
            return _lacking(clause, "input", str(clause.key), inputs)
        absent = [name for name in pairs.values() if outputs.known and name not in outputs]
        return _lacking(clause, "output", absent[0], outputs) if absent else None
    if clause.key is not None and clause.key not in inputs:
        return _lacking(clause, "input", clause.key, inputs)
    specs = inputs.values() if clause.key is None else [inputs[clause.key]]
    dims = dict.fromkeys(name for spec in specs for name in spec.symbols)
    owner = "the inputs" if clause.key is None else f"`{clause.key}`"
    return None if clause.value in dims else _lacking(clause, f"dim of {owner}", clause.value, dims)


def _lacking(clause: Clause, what: str, name: str, names: Iterable[str]) -> FileError:
    known = list(names)
    hint = f"there are {listing(known)}" if known else "give that axis a name in [inputs]"
    message = f"`{clause.kind}` names `{excerpt(name)}`, which is no {what}"
    return FileError(message, did_you_mean(name, known, hint))
