"""Print pip constraints that hold each requirement to the oldest version that it admits."""

from __future__ import annotations

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def constraints() -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    bounds = (re.match(r"([\w-]+)>=([\w.]+)", each) for group in groups for each in group)
    return "\n".join(sorted({f"{bound[1]}=={bound[2]}" for bound in bounds if bound}))


if __name__ == "__main__":
    print(constraints())
