"""Print constraints.txt with each of our own requirements at the oldest version that it admits."""

from __future__ import annotations

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def constraints() -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    stated = "\n".join(requirement for group in groups for requirement in group)
    pinned = (ROOT / "constraints.txt").read_text()
    versions = {
        name.replace("_", "-").lower(): version
        for text, relation in ((pinned, "=="), (stated, ">="))
        for name, version in re.findall(rf"^([\w.-]+){relation}([\w.]+)", text, re.MULTILINE)
    }
    return "\n".join(f"{name}=={version}" for name, version in versions.items())


if __name__ == "__main__":
    print(constraints())
