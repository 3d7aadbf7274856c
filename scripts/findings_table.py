"""Write the table of docs/findings.md from the codes."""

from pathlib import Path

from dltypes.core.codes import CODES

PAGE = Path(__file__).parent.parent / "docs" / "findings.md"

if __name__ == "__main__":
    lines = PAGE.read_text().splitlines()
    rows = [number for number, line in enumerate(lines) if line.startswith("| `")]
    lines[rows[0] : rows[-1] + 1] = [
        f"| `{name}` | {code.severity} | {code.meaning} | {code.fix} |"
        for name, code in CODES.items()
    ]
    PAGE.write_text("\n".join(lines) + "\n")
