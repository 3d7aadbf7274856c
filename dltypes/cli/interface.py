"""A signature's inputs, outputs and limits, as `inspect` and `convert` show them."""

from __future__ import annotations

from dltypes.cli.output import print_section
from dltypes.core.ports import Ports
from dltypes.core.signature import Signature, worth_stating
from dltypes.core.spec import extra_fields
from dltypes.symbolic.constraint import describe


def print_interface(signature: Signature) -> None:
    print_section("inputs", port_rows(signature.inputs))
    print_section("outputs", port_rows(signature.outputs))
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


def port_rows(ports: Ports) -> list[tuple[str, str]]:
    def extra(key: str, value: object) -> str:
        shown = f"[{len(value)} values]" if isinstance(value, list) else value
        return f", {key}" if value is True else f", {key} {shown}"

    return [
        (name, str(spec) + "".join(extra(key, value) for key, value in extra_fields(spec).items()))
        for name, spec in ports.items()
    ]
