from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import click

from dltypes import formats
from dltypes.cli.interface import port_rows, print_interface
from dltypes.cli.options import format_option
from dltypes.cli.output import byte_size, plural, print_json, print_section
from dltypes.core.scheme import Scheme
from dltypes.core.signature import Signature, is_weights_only
from dltypes.core.signature_json import parameter_totals
from dltypes.core.text import plain
from dltypes.errors import UsageError
from dltypes.formats.contract_text import contract_text
from dltypes.inference.signatures import all_signatures

_MAX_TENSORS = 20


@click.command("inspect")
@click.argument("model")
@click.option("--contract", is_flag=True, help="Print a contract that the model meets.")
@click.option("--triton", is_flag=True, help="Print a config.pbtxt for Triton Inference Server.")
@click.option("--signature", "name", metavar="NAME", help="One of a model's several signatures.")
@format_option
def command(model: str, contract: bool, triton: bool, name: str | None, output_format: str) -> None:
    """Show a model's inputs, outputs, dim ranges and parameters.

    Needs no framework, loads no weights, and runs nothing from the file.
    """
    if contract and output_format == "json":
        raise UsageError("a contract is TOML", "leave out --contract or --format json")
    if triton and (contract or output_format == "json"):
        raise UsageError("a config.pbtxt is protobuf text", "leave out --contract and --format")
    if contract or triton:
        from dltypes.checking.checker import real_signatures
    signatures = real_signatures(model) if contract or triton else all_signatures(model)
    with formats.about(model):
        signature = formats.pick(signatures, name)
        if triton:
            from dltypes.formats.triton import config_text

            click.echo(config_text(signature))
            return
    if contract:
        click.echo(contract_text(signature))
    elif output_format == "json":
        print_json(signature.to_dict())
    else:
        click.echo(f"{click.style(plain(model), bold=True)}: {plain(signature.format)}")
        _print_signature(signature)


def _print_signature(signature: Signature) -> None:
    if len(signature.available) > 1:
        marked = [(n, "shown" if n == signature.name else "") for n in signature.available]
        print_section("signatures", marked)
    print_interface(signature)
    if is_weights_only(signature):
        rows = port_rows(signature.parameters)
        more = [(f"... {len(rows) - _MAX_TENSORS:,} more", "--contract lists them all")]
        print_section(
            "tensors", rows if len(rows) <= _MAX_TENSORS + 1 else rows[:_MAX_TENSORS] + more
        )
    if totals := parameter_totals(signature):
        by_dtype = totals["by_dtype"]
        entries = by_dtype if len(by_dtype) == 1 else {**by_dtype, "total": totals}
        print_section("parameters", [_totals_row(*item) for item in entries.items()], (1, 2, 3))
    print_section("quantization", _scheme_rows(signature), (0, 1))
    notes = [*signature.notes, *signature.provenance.missing_weights]
    print_section("notes", [(note,) for note in notes])


def _scheme_rows(signature: Signature) -> Iterator[tuple[str, ...]]:
    groups: dict[Scheme, list[tuple[int, int]]] = {}
    for spec in signature.parameters.values():
        if scheme := spec.scheme:
            groups.setdefault(scheme, []).append((math.prod(spec.sizes or ()), scheme.nbytes))
    for scheme, members in groups.items():
        count, size = map(sum, zip(*members, strict=True))
        yield plural(len(members), "tensor"), f"{8 * size / max(count, 1):.2f} bits", str(scheme)


def _totals_row(name: str, totals: dict[str, Any]) -> tuple[str, ...]:
    return (
        name,
        f"{totals['count']:,}",
        byte_size(totals["bytes"]),
        plural(totals["tensors"], "tensor"),
    )
