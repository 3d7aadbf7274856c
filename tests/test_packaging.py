import json
import re
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from dltypes.system.packages import OLDEST

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BOUNDS = {
    canonicalize_name(requirement.name): Version(bound.version)
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for requirement in map(Requirement, group)
    for bound in requirement.specifier
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, as an index would serve it."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", folder, ROOT], check=True
    )
    return next(folder.glob("*.whl"))


def test_the_wheel_has_each_adapter_as_a_typed_top_level_package(wheel):
    packages = {"dltypes", *(path.name for path in (ROOT / "adapters").glob("dltypes_*"))}
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == packages
    assert {f"{package}/py.typed" for package in packages} <= set(names)


def test_the_oldest_environment_is_at_each_declared_bound():
    lines = (ROOT / "constraints-oldest.txt").read_text().split()
    pinned = {name: Version(version) for name, version in (line.split("==") for line in lines)}
    assert {name: pinned.get(name) for name in BOUNDS} == BOUNDS


def test_an_older_framework_is_refused_at_the_declared_bound():
    for module, oldest in OLDEST.items():
        assert BOUNDS[module] == Version(oldest)


def test_no_test_needs_a_newer_release_than_the_pinned_one():
    """Or `make test` would leave it out."""
    pinned = dict(line.split("==") for line in (ROOT / "constraints.txt").read_text().split())
    pinned = {canonicalize_name(name): Version(version) for name, version in pinned.items()}
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    needs = re.findall(r'(?:since|at_least)\(\s*"([\w-]+)",\s*"([\d.]+)"', sources)
    assert needs
    assert [n for n in needs if Version(n[1]) > pinned[canonicalize_name(n[0])]] == []


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_alone_it_inspects_a_real_model(source, wheel, tmp_path):
    from tests.support import published

    model = published.minilm()
    venv.create(tmp_path / "env", with_pip=True)

    def run(program, *args):
        return subprocess.check_output([tmp_path / "env/bin" / program, *args], cwd=tmp_path)

    run("pip", "install", wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    packages = json.loads(run("dltypes", "doctor", "--format", "json"))["packages"]
    assert {package["name"] for package in packages if package["version"]} == {"numpy", "ml_dtypes"}
    assert b"float32[batch_size, sequence_length, 384]" in run("dltypes", "inspect", model)
