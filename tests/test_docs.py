"""Run the examples in the README and the docs, and hold their tables to the code."""

import doctest
import re
import runpy
import shlex
import tomllib
from pathlib import Path

import pytest

import dltypes
from dltypes.core.codes import CODES
from dltypes.verify.compare import TOLERANCES
from tests.support.releases import since

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted((ROOT / "docs").glob("*.md")),
]
GUIDES = sorted((ROOT / "docs" / "how-to").glob("*.md"))
# A page, and terms that a reader who knows the field would search for to find it.
TERMS = {
    "precision": "calibration, SmoothQuant, per-channel, QDQ, mixed precision, sensitivity, "
    "post-training quantization, dynamic quantization, static quantization, weight-only, "
    "cosine similarity, KL divergence",
    "converting": "dynamic axes, dynamic_axes, dynamic_shapes, KV cache, opset, custom op",
    "hugging-face": "KV cache, past_key_values, Optimum, sliding window, mixture of experts, "
    "trust_remote_code, gated, offline, sentence-transformers, external data",
    "graphs": "shape inference, dynamic axes, opset, data-dependent",
    "contracts": "dynamic axes, KV cache, backward compatibility",
    "targets": "opset, execution provider, optimization profile, CPU fallback",
    "translations": "constant folding",
    "tensors": "zero-copy, DLPack, per-tensor, per-channel, zero point",
    "promotion": "type promotion, autocast, mixed precision",
    "weights": "checkpoint, safetensors, tied weights",
}


def blocks(language):
    return [
        pytest.param(text, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, text in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


def run_commands(text, run):
    for example in text.split("$ dltypes ")[1:]:
        command, _, shown = example.partition("\n")
        printed = run(*shlex.split(command)).stdout
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def demo():
    return runpy.run_path(str(ROOT / "examples" / "demo.py"))


@pytest.fixture(scope="module")
def demo_folder(demo, tmp_path_factory):
    demo["write_files"](folder := tmp_path_factory.mktemp("demo"))
    return folder


@pytest.mark.parametrize("text", blocks("python"))
def test_a_python_example_holds(text, demo_folder, monkeypatch):
    monkeypatch.chdir(demo_folder)
    assert "assert " in text
    exec(text, {})


@pytest.mark.parametrize("text", blocks("console"))
def test_a_command_prints_what_the_page_shows(text, demo_folder, monkeypatch, run):
    monkeypatch.chdir(demo_folder)
    run_commands(text, run)


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_works_from_top_to_bottom_in_an_empty_folder(page, tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S):
        if language == "python":
            assert "assert" in text
            exec(text, names)
        elif language == "console":
            run_commands(text, run)
        elif file := re.match(r"# (\w+\.toml)\n", text):
            Path(file[1]).write_text(text)


@pytest.mark.parametrize("text", blocks("toml"))
def test_a_contract_example_is_valid(text, write, validate):
    validate("contract", tomllib.loads(text))
    assert dltypes.signature(write("c.toml", text)).inputs


def test_the_demo_converts_checks_and_catches(demo, capfd, tmp_path):
    demo["main"](tmp_path)
    printed = capfd.readouterr().out
    assert all(line in printed for line in ("wrote demo.onnx", "ok demo.onnx", "failed broken.pt2"))
    assert demo["CONTRACT"] in (ROOT / "README.md").read_text()


def test_the_table_of_codes_is_current():
    rows = re.findall(r"^\| `.*", (ROOT / "docs" / "findings.md").read_text(), re.M)
    assert rows == [f"| `{n}` | {c.severity} | {c.meaning} | {c.fix} |" for n, c in CODES.items()]


def test_the_porting_guide_is_what_the_rules_give():
    script = runpy.run_path(str(ROOT / "scripts" / "porting_guide.py"))
    page = (ROOT / "docs" / "porting.md").read_text()
    assert script["refreshed"](page) == page
    assert page.count("<!-- table: ") == len(script["TABLES"])


@since("onnx", "1.24", "its list of ops")
def test_the_table_of_ops_is_current():
    page = (ROOT / "docs" / "ops.md").read_text()
    assert runpy.run_path(str(ROOT / "scripts" / "op_table.py"))["table"]() in page


def test_the_table_of_tolerances_is_current():
    page = (ROOT / "docs" / "converting.md").read_text()
    rows = re.findall(r"^\| (\w+) \| (\de-\d+) \| (\de-\d+) \|", page, re.M)
    assert {name: (float(a), float(b)) for name, a, b in rows} == TOLERANCES


@pytest.mark.parametrize("page", PAGES + GUIDES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_links_to_every_page_and_example():
    readme = (ROOT / "README.md").read_text()
    files = [*(ROOT / "docs").rglob("*.md"), *(ROOT / "examples").glob("*.py")]
    assert [f.name for f in files if f"({f.relative_to(ROOT).as_posix()}" not in readme] == []


@pytest.mark.parametrize("name", TERMS)
def test_a_search_for_the_usual_term_finds_the_page(name):
    page = (ROOT / "docs" / f"{name}.md").read_text().lower()
    assert [term for term in TERMS[name].split(", ") if term.lower() not in page] == []
