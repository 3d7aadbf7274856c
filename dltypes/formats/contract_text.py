"""Write the contract that a model meets."""

from __future__ import annotations

import re
from typing import Any

from dltypes.core.clauses import to_document
from dltypes.core.signature import (
    Signature,
    is_contract,
    is_weights_only,
    symbols_in,
    worth_stating,
)
from dltypes.core.signature_json import VERSION
from dltypes.core.spec import TensorSpec, extra_fields
from dltypes.symbolic.constraint import describe


def contract_text(signature: Signature) -> str:
    sections = {"inputs": signature.inputs, "outputs": signature.outputs}
    if is_weights_only(signature) or is_contract(signature) or not signature.inputs.known:
        sections["parameters"] = signature.parameters
    tables = {title: ports for title, ports in sections.items() if ports.known}
    # A contract can limit only the dims that it shows.
    shown = {name for ports in tables.values() for name in symbols_in(ports)}
    enforced, assumed = (
        [limit for limit in worth_stating(limits) if limit.symbols <= shown]
        for limits in (signature.constraints, signature.assumed)
    )
    lines = [f"version = {VERSION}"]
    if len(signature.available) > 1 and signature.name is not None:
        lines.append(f"signature = {_value(signature.name)}")
    if assumed:
        lines.append(
            f"# Assumed at export but not enforced: {_escaped(', '.join(describe(assumed)))}"
        )
    if enforced or assumed:
        lines.append(f"require = {_value(describe([*enforced, *assumed]))}")
    lines += (f"{k} = {_value(v)}" for k, v in to_document(signature.behaviour).items())
    for title, ports in (tables or {"outputs": signature.outputs}).items():
        lines += ["", f"[{title}]", *(f"{_key(name)} = {_entry(s)}" for name, s in ports.items())]
    return "\n".join(lines)


def _entry(spec: TensorSpec) -> str:
    if not (extras := extra_fields(spec)):
        return _value(str(spec))
    return _value({"spec": str(spec), **extras})


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: Any) -> str:
    if isinstance(value, str):
        return f'"{_escaped(value)}"'
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(key)} = {_value(x)}" for key, x in value.items()) + "}"
    return repr(value).lower()


def _escaped(text: str) -> str:
    """ASCII only, so that the contract survives any shell's redirection."""

    def escape(found: re.Match[str]) -> str:
        code = ord(found[0])
        if found[0] in '"\\':
            return "\\" + found[0]
        return f"\\u{code:04X}" if code <= 0xFFFF else f"\\U{code:08X}"

    return re.sub(r'["\\]|[^ -~]', escape, text.encode(errors="backslashreplace").decode())
