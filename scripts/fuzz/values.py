"""Damage to bytes, text and JSON, and the awkward values that it is done with."""

import copy
import json
import math
import re
from collections.abc import Iterator
from random import Random
from typing import Any

INTEGERS = (
    *(0, 1, 2, 3, 4, 5, 7, 8, 16, 63, 64, 65, 127, 128, 255, 256, 4096, 65535, 10**6),
    *(-1, -2, -3, -64, -(2**31), -(2**63), 2**31 - 1, 2**31, 2**32 - 1, 2**62, 2**63 - 1, 2**63),
)
TEXTS = (
    *("", " ", ".", "..", "a.b", "../x", "/x", "C:\\x", "?", "-1", "0", "None", "spec", "version"),
    *("a\nb", "\x1b[2J", "\0", "\x7f", "\x9b", "\u202e", "\ud800", "\U0001f600", '"', "'", "\\"),
    *("[", "{}", "%s", "{0}", "<b>", "n'", "#0", "é", "ﬁ", "²", "min", "if"),
    *("x" * 5000, "1" * 5000),
)
_NAMES = ("n", "m", "batch", "seq", "b", "s", "s17", "h")
_DTYPES = ("float32", "int64", "bf16", "any", "floating", "f16|i8", "float", "string", "qint8")
_TOKEN = re.compile(r"\w+|\W")


def dim(rng: Random, depth: int = 3) -> str:
    if depth <= 0 or rng.random() < 0.25:
        return rng.choice([*_NAMES, *_NAMES, "1", "2", "3", str(rng.choice(INTEGERS))])
    a, b = dim(rng, depth - 1), dim(rng, depth - 1)
    if rng.random() < 0.75:
        return f"({a} {rng.choice(['+', '+', '-', '*', '*', '//', '//', '%'])} {b})"
    exported = ("FloorDiv({}, {})", "Mod({}, {})", "floor({}/{})", "ceiling({}/{})", "abs({})")
    forms = ("min({}, {})", "max({}, {})", "{}**2", "({})**16", "-{}", rng.choice(exported))
    return rng.choice(forms).format(a, b)


def limit(rng: Random, depth: int = 2) -> str:
    if depth <= 0 or rng.random() < 0.6:
        a, b = (dim(rng, rng.choice([0, 0, 1, 2, 4])) for _ in "ab")
        return f"{a} {rng.choice(['<=', '<=', '>=', '<', '>', '==', '!='])} {b}"
    forms = ("({}) or ({})", "({}) and ({})", "not ({})", f"{dim(rng, 1)} in (1, 8, {dim(rng, 1)})")
    return rng.choice(forms).format(limit(rng, depth - 1), limit(rng, depth - 1))


def spec(rng: Random) -> str:
    axes = (
        rng.choice(["?", "...", "*lead"])
        if rng.random() < 0.15
        else dim(rng, rng.choice([0, 1, 4]))
        for _ in range(rng.choice([0, 1, 2, 2, 3, 4]))
    )
    return f"{rng.choice(_DTYPES)}[{', '.join(axes)}]"


def repeats(rng: Random, size: int) -> int:
    """How often to repeat something of `size` bytes: enough to show time that grows too fast."""
    return max(2, min(rng.choice([2, 2, 2, 3, 3, 10, 70, 300, 3000]), 50_000 // max(size, 1)))


def damaged_text(text: str, rng: Random) -> str:
    tokens = _TOKEN.findall(text) or [""]
    at = rng.randrange(len(tokens))
    end = at + rng.choice([1, 1, 2, 3, 6])
    match rng.randrange(8):
        case 0:
            return rng.choice(TEXTS)
        case 1:
            is_limit = re.search("[<>=]", text)
            return spec(rng) if "[" in text else limit(rng) if is_limit else dim(rng)
        case 2:
            tokens[at:end] *= repeats(rng, len("".join(tokens[at:end])))
        case 3:
            del tokens[at:end]
        case 4:
            tokens.insert(at, rng.choice([*TEXTS, *"()[],*-=|:.\n"]))
        case 5:
            tokens[at] = rng.choice(tokens)
        case _:
            words = [index for index, token in enumerate(tokens) if token.isalnum()] or [at]
            tokens[rng.choice(words)] = rng.choice([dim(rng), str(rng.choice(INTEGERS))])
    return "".join(tokens)


def damaged_bytes(data: bytes, rng: Random) -> bytes:
    at = rng.randrange(len(data) or 1)
    match rng.randrange(10):
        case 0:
            return data[:at]
        case 1:
            return data[:at] + data[at + rng.choice([1, 2, 8]) :]
        case 2:
            piece = data[rng.randrange(len(data) or 1) :][: rng.choice([1, 4, 8, 40])]
            return data[:at] + piece + data[at + rng.choice([0, len(piece)]) :]
        case 3 | 4 | 5:
            return data[:at] + rng.randbytes(1) + data[at + 1 :]
    width = rng.choice([1, 2, 4, 8, 8])
    return with_integer(data, at - at % width, width, rng.choice(INTEGERS))


def with_integer(data: bytes, at: int, width: int, value: int) -> bytes:
    return data[:at] + (value % 256**width).to_bytes(width, "little") + data[at + width :]


def _places(tree: Any) -> Iterator[tuple[Any, Any]]:
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from _places(tree[key])


def damaged_tree(tree: Any, rng: Random) -> Any:
    """Of JSON's values. Each key is as likely to be hit as another, however often it stands."""
    root = [copy.deepcopy(tree)]
    by_key: dict[object, list[tuple[Any, Any]]] = {}
    for owner, key in _places(root):
        by_key.setdefault(key, []).append((owner, key))
    alike = rng.choice(list(by_key.values()))
    owner, key = rng.choice(alike)
    value, choice = owner[key], rng.random()
    if choice < 0.1 and owner is not root:
        del owner[key]
    elif choice < 0.2 and isinstance(owner, dict):
        owner[damaged_text(key, rng)] = owner.pop(key)
    elif choice < 0.3 and owner is not root:
        count = repeats(rng, len(json.dumps(value)))
        if isinstance(owner, list):
            owner += [value] * count
        else:
            owner |= {f"{key}{index}": value for index in range(count)}
    elif choice < 0.4:
        donor, place = rng.choice(alike)
        owner[key] = copy.deepcopy(donor[place])
    elif choice < 0.55:
        odd = (None, True, False, 0.5, 2.0, 1e39, 1e-50, math.nan, math.inf, 10**400, [], {})
        owner[key] = rng.choice([*odd, [value], {"a": value}, str(value), rng.choice(TEXTS), 1])
    else:
        owner[key] = _of_the_same_kind(value, rng)
    return root[0]


def _of_the_same_kind(value: Any, rng: Random) -> Any:
    if isinstance(value, str):
        return damaged_json(value, rng) if value[:1] in ("[", "{") else damaged_text(value, rng)
    if isinstance(value, dict | list):
        return damaged_tree(value, rng) if value else [limit(rng)]
    return not value if isinstance(value, bool) else rng.choice(INTEGERS)


def damaged_json(text: str, rng: Random) -> str:
    try:
        tree = json.loads(text)
    except (ValueError, RecursionError):
        return damaged_text(text, rng)
    return json.dumps(damaged_tree(tree, rng))


def as_toml(value: Any, top: bool = True) -> str:
    if isinstance(value, dict):
        entries = [f"{json.dumps(key)} = {as_toml(child, False)}" for key, child in value.items()]
        return "\n".join(entries) if top else "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(as_toml(child, False) for child in value) + "]"
    return json.dumps(value) if isinstance(value, str | bool) else str(value)
