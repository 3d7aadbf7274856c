from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from dltypes.cli.options import format_option
from dltypes.cli.output import print_json, print_section
from dltypes.core.dtype import DType
from dltypes.errors import UsageError
from dltypes.promotion import advice, diff, matrix, namesakes, rules
from dltypes.promotion.operands import Operand, Outcome
from dltypes.promotion.ops import OPS, arity, expression, find_op
from dltypes.promotion.rules.mixed import DOCUMENTED_ONLY

if TYPE_CHECKING:
    from dltypes.protocols import Array

_DOCUMENTED = "from the documentation; never run"


# A negative number is an operand, and not an option.
@click.command("promote", context_settings={"ignore_unknown_options": True})
@click.argument("operands", metavar="[A [B]]", nargs=-1)
@click.option("--op", default="add", show_default=True, help="An array API name, or an operator.")
@click.option("--framework", "frameworks", metavar="F", multiple=True, help="[default: all]")
@click.option("--mixed", metavar="DTYPE", help="Under autocast or a Keras policy of this type.")
@format_option
def command(
    operands: tuple[str, ...],
    op: str,
    frameworks: tuple[str, ...],
    mixed: str | None,
    output_format: str,
) -> None:
    """Show the dtype that an op returns in each framework.

    An operand is a dtype (int32), a 0-d tensor ('float32[]'), a Python number (0.5), a NumPy
    scalar ('np.float32(0.5)') or a weak type of JAX (weak-float32). With no operands, draw the
    whole matrix of one framework, or of two with their differences marked.
    """
    if unknown := [word for word in operands if word.startswith("--")]:
        raise click.NoSuchOption(unknown[0])
    op, low = find_op(op), diff.read_mixed(mixed)
    modes = diff.modes_of(frameworks, low)
    if operands or arity(op) == 0:
        _show_one(diff.ask(operands, op, low), modes, output_format)
    elif arity(op) == 2 and len(modes) > 2:
        raise UsageError(
            "a matrix compares at most two frameworks",
            "pass `--framework torch --framework jax`, or two operands such as `int32 float16`",
        )
    else:
        _show_all(op, modes, low, output_format)


def _show_one(question: diff.Question, modes: list[str], output_format: str) -> None:
    from dltypes.promotion.values import shown

    def text(array: Array) -> str:
        listed = ", ".join(map(shown, array.reshape(-1)))
        return listed if array.size == 1 else f"[{listed}]"

    found, witness = diff.compare(question, modes)
    values = {mode: text(array) for mode, array in witness.results.items()} if witness else {}
    inputs = witness and [text(array) for array in witness.inputs]
    outcomes = {m: o for m in modes if isinstance(o := question.outcome(m), Outcome)}
    defaults = dict(found.defaults)
    if output_format == "json":
        entries = {
            m: _entry(m, outcomes.get(m), found.refusals.get(m), values.get(m)) for m in modes
        }
        facts: dict[str, Any] = {
            "agree": found.agree,
            "witness": inputs,
            "cast": found.cast and found.cast.name,
        }
        facts["defaults"] = defaults
        print_json({"version": 1, "expression": found.expression, "frameworks": entries, **facts})
        return
    agreement = "the dtypes agree, and the values do not" if defaults else "all agree"
    click.echo(f"{found.expression}: {agreement if found.agree else 'the frameworks differ'}")
    rows = [
        (mode, f"refuses: it {found.refusals[mode]}")
        if mode in found.refusals
        else (mode, _described(mode, outcomes[mode]))
        for mode in modes
    ]
    print_section("dtype", rows)
    print_section(f"by default, {question.op}", defaults.items())
    if inputs:
        print_section(expression(question.op, *inputs), values.items())
    if not found.agree and not question.mixed:
        click.echo(f"\nfix: {_fix(question, found.cast, modes)}")


def _entry(mode: str, result: Outcome | None, refusal: str | None, value: str | None) -> Any:
    return {
        "dtype": result and result.dtype.name,
        "weak": bool(result and result.weak),
        "accumulator": result and result.accumulator and result.accumulator.name,
        "refusal": refusal,
        "value": value,
        "documented_only": mode in DOCUMENTED_ONLY,
    }


def _described(mode: str, result: Outcome) -> str:
    remarks = [
        *(["weak"] if result.weak else []),
        *([f"summed in {result.accumulator}"] if result.accumulator else []),
        *([_DOCUMENTED] if mode in DOCUMENTED_ONLY else []),
    ]
    return ", ".join([result.dtype.name, *remarks])


def _fix(question: diff.Question, cast: DType | None, modes: list[str]) -> str:
    if OPS[question.op] in ("creation", "filling"):
        return "pass a dtype"
    if cast is None:
        wide = ["jax-x64" if mode.startswith("jax") else mode for mode in modes]
        if wide == modes or not (
            cast := advice.agreeing_cast(question.op, question.operands, wide)
        ):
            is_taken = all(isinstance(question.outcome(mode), Outcome) for mode in modes)
            instead = "cast the result" if is_taken else "use another op or other operands"
            return f"no cast of the operands makes them all agree; {instead}"
        return f"turn on jax_enable_x64, and {_fix(question, cast, wide)}"
    forms = {operand.form for operand in question.operands}
    scalar = ", and pass the scalar as a Python number" if "numpy" in forms else ""
    lost = [str(o) for o in question.operands if not advice.holds(cast, o)]
    loss = f", which does not hold every value of {' or '.join(lost)}" if lost else ""
    count = sum(operand.is_tensor for operand in question.operands)
    return f"cast {'both' if count == 2 else 'the tensor'} to {cast}{loss}{scalar}"


def _show_all(op: str, modes: list[str], mixed: DType | None, output_format: str) -> None:
    seconds = [(b,) for b in matrix.columns(op, mixed)] if arity(op) == 2 else [()]
    firsts = [a for a in matrix.COLUMNS if not rules.uncovered(op, (a, *seconds[0]), mixed)]
    if not firsts:
        raise UsageError(f"{op} has rules only under mixed precision", "pass --mixed float16")
    firsts = [a for a in firsts if a.is_tensor] or firsts
    table = {
        (a, *b): [matrix.cell(mode, op, (a, *b), mixed) for mode in modes]
        for a in firsts
        for b in seconds
    }
    defaults = namesakes.defaults_of(op, modes, (a.dtype for a in firsts))
    if output_format == "json":
        cells = [
            {"operands": list(map(str, operands)), "dtypes": [d and d.name for d in found]}
            for operands, found in table.items()
        ]
        print_json(
            {"version": 1, "op": op, "frameworks": modes, "cells": cells, "defaults": defaults}
        )
        return
    differing = sum(len(set(found)) > 1 for found in table.values())
    verdict = f": {differing} of {len(table)} cells differ" if modes[1:] else ""
    click.echo(f"{expression(op, *'ab'[: arity(op)])} in {', '.join(modes)}{verdict}\n")
    if arity(op) == 2:
        _draw(
            [matrix.heading(b) for (b,) in seconds],  # type: ignore[misc]
            {a: [_merged(table[a, *b]) for b in seconds] for a in firsts},
        )
    else:
        _draw(
            modes,
            {a: [(matrix.short(d), len(set(table[a,])) > 1) for d in table[a,]] for a in firsts},
        )
    both = f"; x/y is x in {modes[0]} and y in {modes[1]}" if arity(op) == 2 and differing else ""
    click.echo(f"\n{matrix.REFUSED} is refused{both}")
    print_section(f"by default, {op}", defaults.items())
    for mode in set(modes).intersection(DOCUMENTED_ONLY):
        click.echo(f"{mode}: {_DOCUMENTED}")


def _merged(found: Sequence[DType | None]) -> tuple[str, bool]:
    return "/".join(map(matrix.short, dict.fromkeys(found))), len(set(found)) > 1


def _draw(headings: list[str], rows: dict[Operand, list[tuple[str, bool]]]) -> None:
    lines = [[(text, False) for text in ("", *headings)]]
    lines += [[(matrix.heading(operand), False), *cells] for operand, cells in rows.items()]
    widths = [max(len(text) for text, _ in column) for column in zip(*lines, strict=True)]
    for row, line in enumerate(lines):
        cells = (
            click.style(text, "yellow" if differs else None, bold=not (row and column) or None)
            + " " * (widths[column] - len(text))
            for column, (text, differs) in enumerate(line)
        )
        click.echo(" ".join(cells).rstrip())
