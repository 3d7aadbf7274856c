"""ONNX's own node tests: each is a model of one op, or of its definition, with real outputs."""

import runpy
from pathlib import Path

import onnx
import pytest

from dltypes.inference.node import RULES
from tests.support.node_cases import as_array, by_name, node_cases, variant
from tests.support.proofs import assert_types, prove
from tests.support.releases import since

# The lists are of this release's cases, and older ones have wrong values for some ops.
pytestmark = since("onnx", "1.24", "its node tests")


@pytest.fixture(scope="module")
def cases():
    return node_cases()


def check(case, form):
    """Whether every output is fully known."""
    model, sizes = variant(case, form)
    proof = prove(model)
    assert [f for f in proof.findings if f.severity == "error" or "Error(" in f.message] == []
    assert all(part.holds(sizes) for part in proof.signature.constraints), proof.limits
    if not proof.analysis.cases:
        return False
    (found,) = (c for c in proof.analysis.cases if c.condition.holds(sizes))
    pairs = zip(model.graph.output, case.data_sets[0][1], strict=True)
    arrays = {port.name: as_array(value) for port, value in pairs if value is not None}
    assert_types(found.outputs, arrays, sizes)
    return all(
        s.dtype and s.shape is not None and None not in s.shape for s in found.outputs.values()
    )


@pytest.mark.listed
@pytest.mark.parametrize("form", ["plain", "constant", "symbolic"])
def test_inferred_types_agree_with_the_expected_outputs(cases, form, sample_size, refusals):
    # Most of the time goes to the definitions of Attention.
    chosen = [
        c for i, c in enumerate(cases) if "expanded" not in c.name or i % sample_size(11, 1) == 0
    ]
    refusals.check("inference", form, by_name(chosen), lambda case: not check(case, form))


def test_the_table_of_signatures_is_that_of_the_installed_onnx():
    root = Path(__file__).parents[2]
    text = runpy.run_path(str(root / "scripts" / "onnx_schemas.py"))["text"]()
    assert text == (root / "dltypes" / "formats" / "onnx" / "schemas.txt").read_text()


def test_every_standard_op_has_a_rule_or_a_definition():
    schemas = (s for s in onnx.defs.get_all_schemas() if not s.domain and ("", s.name) not in RULES)
    undefined = [
        s.name for s in schemas if not (s.has_function or s.has_context_dependent_function)
    ]
    assert undefined == ["DequantizePacked"]
