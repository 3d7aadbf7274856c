"""A signature's inputs, outputs and limits, as `inspect` and `convert` show them."""

from __future__ import annotations

import re

from dltypes.cli.output import print_section
from dltypes.core.ports import Ports
from dltypes.core.signature import Signature, worth_stating
from dltypes.core.spec import TensorSpec, extra_fields
from dltypes.symbolic.constraint import describe

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")
_FEW_LAYERS = 3


def print_interface(signature: Signature, *, is_brief: bool = False) -> None:
    for title, ports in (("inputs", signature.inputs), ("outputs", signature.outputs)):
        print_section(title, _by_layer(port_rows(ports)) if is_brief else port_rows(ports))
    enforced = [(text, "") for text in describe(worth_stating(signature.constraints))]
    assumed = describe(worth_stating(signature.assumed))
    unread = signature.provenance.unread_limits
    print_section(
        "dims",
        [
            *enforced,
            *((text, "assumed at export, not enforced") for text in assumed),
            *((text, "enforced, but not understood") for text in unread),
        ],
    )
    print_section("behaviour", [(clause,) for clause in map(str, signature.behaviour)])


def _by_layer(rows: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """One row, `present.{0..29}.key`, for a tensor that every layer has."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, spec in rows:
        groups.setdefault((_LAYER.sub("\0", name, count=1), spec), []).append(name)
    brief = []
    for (pattern, spec), names in groups.items():
        counted = [pattern.replace("\0", str(number)) for number in range(len(names))]
        if len(names) > _FEW_LAYERS and names == counted:
            names = [pattern.replace("\0", f"{{0..{len(names) - 1}}}")]
        brief += [(name, spec) for name in names]
    return brief if len(brief) < len(rows) else rows


def port_rows(ports: Ports) -> list[tuple[str, str]]:
    def extra(key: str, value: object) -> str:
        shown = f"[{len(value)} values]" if isinstance(value, list) else value
        return f", {key}" if value is True else f", {key} {shown}"

    def text(spec: TensorSpec) -> str:
        extras = "".join(extra(key, value) for key, value in extra_fields(spec).items())
        return f"{spec}{extras}, {spec.scheme.name}" if spec.scheme else f"{spec}{extras}"

    return [(name, text(spec)) for name, spec in ports.items()]
