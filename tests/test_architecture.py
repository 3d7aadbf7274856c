"""Imports point inward, and the public surface is the one that the docs describe."""

import ast
import subprocess
import sys
from pathlib import Path

import dltypes

ROOT = Path(__file__).parents[1]
FRAMEWORKS = {"torch", "jax", "tensorflow", "keras", "onnx", "onnx_ir", "onnxruntime", "ml_dtypes"}


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def foreign(folder):
    return {
        (path, name)
        for path, name in imports(folder)
        if name.split(".")[0] not in sys.stdlib_module_names
    }


def test_the_core_imports_only_itself_and_through_the_bridge():
    outside = {
        path.name for path, name in foreign("dltypes/core") if not name.startswith("dltypes.core")
    }
    assert outside == {"bridge.py"}


def test_the_readers_import_only_the_core():
    assert {name.split(".")[1] for _, name in foreign("dltypes/formats")} == {"core", "formats"}


def test_the_centre_imports_no_framework_no_adapter_and_not_the_command_line():
    for path, name in foreign("dltypes"):
        assert name.split(".")[0] not in FRAMEWORKS, path
        assert not name.startswith("dltypes_"), path
        assert not name.startswith("dltypes.cli") or {"cli", "__main__.py"} & set(path.parts), path


def test_an_adapter_imports_no_other_adapter_but_the_hub_and_no_service():
    for path, name in foreign("adapters"):
        top, _, rest = name.partition(".")
        assert not top.startswith("dltypes_") or top in (
            path.relative_to(ROOT).parts[1],
            "dltypes_onnx",
        )
        allowed = ("casting", "core", "formats", "promotion", "protocols")
        assert top != "dltypes" or rest.split(".")[0] in allowed, path


def test_importing_and_using_the_schema_loads_only_the_standard_library():
    code = """
import sys
before = set(sys.modules)
import dltypes
for name in dltypes.__all__:
    getattr(dltypes, name)
dltypes.check(dltypes.signature(inputs=["bf16[n]"]))
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["dltypes"]


def test_collecting_the_quick_tests_loads_no_large_framework():
    code = """
import sys, pytest
assert pytest.main(["--collect-only", "-qqq", "@tests/quick.txt"]) == 0
print("loaded:", *{"torch", "jax", "tensorflow", "tvm"} & sys.modules.keys())
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT)
    assert printed.splitlines()[-1] == "loaded:"


def test_every_public_name_is_documented():
    manual = (ROOT / "docs" / "library.md").read_text()
    assert [name for name in dltypes.__all__ if f"`{name}" not in manual] == []
