"""Each package imports only those above it, and the public surface is the documented one."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import dltypes

ROOT = Path(__file__).parents[1]
LAYERS = """errors symbolic core system formats protocols files casting exchange annotations ir
inference verify behaviour unfreezing promotion lowering precision converting comparing checking
reports cli tensors models testing __main__ __init__""".split()
# What a layer, and each one below it, may import besides the standard library.
LIBRARIES = {
    "formats": {"google"},
    "files": {"huggingface_hub"},
    "casting": {"numpy", "ml_dtypes", "gguf"},
    "ir": {"onnx", "onnx_ir"},
    "reports": {"click", "rich", "_typeshed"},
}
# `dtype.to("torch")` and `spec.validate(batches)` reach down through this file.
BRIDGE = ROOT / "dltypes" / "core" / "bridge.py"
# Keras models are traced in TensorFlow, and both it and JAX can hold StableHLO.
SHARED = {
    "dltypes_transformers": {"dltypes_torch"},
    "dltypes_keras": {"dltypes_tensorflow"},
    "dltypes_tensorflow": {"dltypes_stablehlo"},
    "dltypes_jax": {"dltypes_stablehlo"},
}


def imports(text):
    """Those inside functions and those for type checking too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_allowed(layer, name):
    top, _, rest = name.partition(".")
    above = LAYERS[: LAYERS.index(layer) + 1]
    if top == "dltypes":
        return rest.partition(".")[0] in (*above, "__version__")
    if name == "numpy.typing.NDArray":  # Only a type.
        return True
    return top in sys.stdlib_module_names or any(top in LIBRARIES.get(own, ()) for own in above)


def test_each_package_imports_only_those_above_it():
    wrong = [
        (str(path.relative_to(ROOT)), name)
        for path in (ROOT / "dltypes").rglob("*.py")
        for name in imports(path.read_text())
        if path != BRIDGE and not is_allowed(Path(path.relative_to(ROOT).parts[1]).stem, name)
    ]
    assert wrong == []


@pytest.mark.parametrize(
    ("layer", "text"),
    [
        ("verify", "def f():\n    from dltypes.converting import pipeline"),
        ("core", "if TYPE_CHECKING:\n    from dltypes import formats"),
        ("inference", "from ..checking import targets"),
        ("formats", "import onnx"),
        ("precision", "import onnxruntime"),
        ("converting", "import dltypes_torch.sources"),
    ],
)
def test_a_wrong_import_would_be_seen(layer, text):
    assert not any(is_allowed(layer, name) for name in imports(text))


def test_an_adapter_imports_no_service_and_no_other_framework_s_adapter():
    for path in (ROOT / "adapters").rglob("*.py"):
        own = path.relative_to(ROOT).parts[1]
        for name in imports(path.read_text()):
            top = name.partition(".")[0]
            assert not top.startswith("dltypes_") or top in (own, *SHARED.get(own, ())), path
            assert top != "dltypes" or is_allowed("precision", name), (path, name)


def test_no_adapter_has_over_5000_lines():
    lines = Counter()
    for path in (ROOT / "adapters").rglob("*.py"):
        lines[path.relative_to(ROOT).parts[1]] += len(path.read_text().splitlines())
    assert {name: count for name, count in lines.items() if count > 5000} == {}


def test_importing_and_using_the_schema_loads_only_the_standard_library():
    code = """
import sys
before = set(sys.modules)
import dltypes
for name in dltypes.__all__:
    getattr(dltypes, name)
dltypes.check(dltypes.signature(inputs=["bf16[n]"]))
loaded = {name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
print(*{name.split("_")[0] for name in loaded})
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
