"""Write the table of docs/ops.md again from the lowering's rules and ONNX's schemas."""

import re
from pathlib import Path

import onnx

import dltypes.lowering.ops  # noqa: F401  (it fills the table)
from dltypes.lowering.rules import RULES

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"


def table() -> str:
    rules = RULES
    schemas = {s.name: s for s in onnx.defs.get_all_schemas() if not s.domain}
    defined = {n for n, s in schemas.items() if s.has_function or s.has_context_dependent_function}
    rows = {
        "its own rule": {name for name, rule in rules.items() if not rule.shaping},
        "its own rule; an input decides a shape": {n for n, r in rules.items() if r.shaping},
        "ONNX's definition in other ops": defined - rules.keys(),
        "not lowered": schemas.keys() - defined - rules.keys(),
    }
    lines = [f"| {how} | {len(ops)} | {', '.join(sorted(ops))} |\n" for how, ops in rows.items()]
    return "| lowered by | count | ops |\n| --- | --- | --- |\n" + "".join(lines)


def refreshed(page: str) -> str:
    return re.sub(r"(<!-- table -->\n\n)(?:\|.*\n)*", lambda found: found[1] + table(), page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
