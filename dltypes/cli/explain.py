from __future__ import annotations

import textwrap
from dataclasses import asdict
from typing import Any

import click

from dltypes.cli.options import format_option
from dltypes.cli.output import print_json, print_section
from dltypes.core.codes import CODES
from dltypes.core.dtype import DTYPES, DType
from dltypes.core.dtype_names import SPELLINGS, parse_dtype, substitute_in
from dltypes.core.spec import DTYPE_KINDS
from dltypes.errors import AmbiguousDTypeError, SpecError, UsageError, did_you_mean


@click.command("explain")
@click.argument("topic", metavar="[CODE|DTYPE]", required=False)
@format_option
def command(topic: str | None, output_format: str) -> None:
    """Explain a finding code or a dtype. With neither, list them."""
    code = (topic or "").strip().lower()
    facts: dict[str, Any]
    if topic is None:
        facts, show = {"codes": list(CODES), "dtypes": list(DTYPES)}, _print_topics
    elif code in CODES:
        facts, show = {"code": code, **asdict(CODES[code])}, _print_code
    else:
        facts, show = _dtype_facts(_find_dtype(topic)), _print_dtype
    if output_format == "json":
        print_json({"version": 1, **facts})
    else:
        show(facts)


def _find_dtype(topic: str) -> DType:
    try:
        return parse_dtype(topic)
    except AmbiguousDTypeError:
        raise
    except SpecError:
        if members := DTYPE_KINDS.get(topic.strip().lower()):
            names = " ".join(name for name, dtype in DTYPES.items() if dtype in members)
            raise UsageError(f"`{topic}` is a kind of dtype", f"name one of: {names}") from None
        hint = did_you_mean(topic, [*CODES, *DTYPES], "`dltypes explain` lists them")
        raise UsageError(f"`{topic}` is neither a finding code nor a dtype", hint) from None


def _dtype_facts(dtype: DType) -> dict[str, Any]:
    layout = (dtype.element or dtype).layout
    limits = {
        key: getattr(dtype, key)
        for key in ("min", "max", "eps", "smallest_normal", "smallest_subnormal")
    }
    lacking = [framework for framework, names in SPELLINGS.items() if dtype not in names]
    return {
        "name": dtype.name,
        "kind": dtype.kind,
        "bits": dtype.bits,
        "element": dtype.element and dtype.element.name,
        "exponent_bits": layout and layout.exponent_bits,
        "mantissa_bits": layout and layout.mantissa_bits,
        # float128's limits do not fit a JSON number.
        **{k: v if isinstance(v, int | float | None) else f"{v:.8e}" for k, v in limits.items()},
        "has_inf": dtype.has_inf,
        "has_nan": dtype.has_nan,
        "names": {framework: names.get(dtype) for framework, names in SPELLINGS.items()},
        "nearest": {f: (held := substitute_in(f, dtype)) and held.name for f in lacking},
    }


def _print_dtype(facts: dict[str, Any]) -> None:
    def number(key: str) -> str:
        value = facts[key]
        return f"{value:.8g}" if isinstance(value, float) else str(value)

    size = "no fixed size" if facts["bits"] is None else f"{facts['bits']} bits"
    made_of = f", made of {facts['element']}" if facts["element"] else ""
    click.echo(f"{click.style(facts['name'], bold=True)}: {facts['kind']}, {size}{made_of}")
    rows = [] if facts["max"] is None else [("range", f"{number('min')} to {number('max')}")]
    if facts["eps"] is not None:
        digits = (facts["mantissa_bits"] + 1) * 0.30103
        specials = [
            word for word, key in (("infinity", "has_inf"), ("NaN", "has_nan")) if facts[key]
        ]
        rows += [
            ("precision", f"eps {number('eps')}, about {digits:.1f} decimal digits"),
            (
                "smallest",
                f"{number('smallest_normal')} normal, {number('smallest_subnormal')} at all",
            ),
            (
                "layout",
                f"{facts['exponent_bits']} exponent and {facts['mantissa_bits']} mantissa bits",
            ),
            ("has", " and ".join(specials) or "no infinity and no NaN"),
        ]
    print_section("values", rows)
    absent = {
        f: f"none; {held} holds it" if held else "none" for f, held in facts["nearest"].items()
    }
    print_section("names", [(f, name or absent[f]) for f, name in facts["names"].items()])


def _print_code(facts: dict[str, Any]) -> None:
    click.secho(f"{facts['severity']}[{facts['code']}]", bold=True)
    for paragraph in (facts["meaning"], f"Fix: {facts['fix']}"):
        click.echo("\n" + textwrap.fill(paragraph, 80))


def _print_topics(facts: dict[str, Any]) -> None:
    click.echo("dltypes explain takes any of these.")
    for title, names in facts.items():
        print_section(
            title, [(line,) for line in textwrap.wrap(" ".join(names), 78, break_on_hyphens=False)]
        )
