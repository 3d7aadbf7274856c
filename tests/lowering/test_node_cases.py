"""ONNX's node tests in each target: the right result, or a refusal that names the cause."""

import random
from contextlib import nullcontext
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import pytest
import torch

import dltypes
from dltypes.lowering.program import Program
from dltypes.protocols import registry
from dltypes_jax.primitives import JaxPrimitives
from dltypes_tensorflow.primitives import TensorFlowPrimitives
from dltypes_torch.primitives import TorchPrimitives
from tests.lowering.node_results import RANDOM, is_plain, is_right, native, without_strings
from tests.support.node_cases import by_name, variant
from tests.support.refusals import read
from tests.support.releases import since

# The lists are of this release's cases, and older ones have wrong values for some ops.
pytestmark = since("onnx", "1.24", "its node tests")

PRIMITIVES = {
    "torch": lambda: TorchPrimitives(torch.zeros(())),
    "jax": JaxPrimitives,
    "tensorflow": TensorFlowPrimitives,
}
# It counts the overhang of `ceil_mode` as padding. ONNX Runtime and torch do not.
AT_FAULT = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@pytest.fixture(scope="module")
def cases():
    return without_strings()


def is_refused(case, run, framework):
    """`run` gives the results, which must be right, or raises a refusal."""
    try:
        with jax.enable_x64() if framework == "jax" else nullcontext():
            results = run(case)
    except dltypes.DLTypesError as error:
        assert "`" in str(error)
        return True
    assert is_right(case, results) or case.name == AT_FAULT
    return False


@pytest.mark.listed
@pytest.mark.parametrize("framework", PRIMITIVES)
def test_each_case_is_right_or_refused_by_name(framework, cases, sample_size, refusals):
    def obstacles(program):
        return program.obstacles(registry.adapter(framework).builder().DTYPES, framework)

    def is_obstructed(case):
        try:
            return bool(obstacles(Program(case.model)))
        except dltypes.DLTypesError:
            return True

    def run(case):
        if found := obstacles(program := Program(case.model)):
            raise dltypes.DLTypesError(found[0].message)
        weights = {name: native(array, framework) for name, array, _ in program.weights()}
        return program.run(
            PRIMITIVES[framework](), native(case.data_sets[0][0], framework), weights
        )

    # JAX compiles each op for each shape, but a case with an obstacle does not get that far.
    if framework == "jax" and (count := sample_size(16, None)):
        drawn = by_name(random.Random(0).sample(cases, count))
        cases = [case for case in cases if case.name in drawn or is_obstructed(case)]
    refusals.check("eager", framework, by_name(cases), lambda c: is_refused(c, run, framework))


@pytest.mark.listed
@pytest.mark.parametrize("framework", PRIMITIVES)
def test_each_case_is_right_when_traced_with_symbolic_dims(framework, cases, sample_size, refusals):
    def run(case):
        model, _ = variant(case, "symbolic")
        for output, own in zip(model.graph.output, case.model.graph.output, strict=True):
            output.CopyFrom(own)
            if own.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
        result = dltypes.convert_model(model, to=framework, verify=False)
        if eager := [f for f in result.report.findings if f.code == "eager-only"]:
            raise dltypes.DLTypesError(f"`{case.name}`: {eager[0].message}")
        given = zip(model.graph.input, case.data_sets[0][0], strict=False)
        inputs = [native(x, framework) for port, x in given if port.name in result.signature.inputs]
        return (jax.jit(result.model) if framework == "jax" else result.model)(*inputs)

    chosen = random.Random(0).sample(cases, 400)[: sample_size(14, None)]
    refusals.check("traced", framework, by_name(chosen), lambda c: is_refused(c, run, framework))


@pytest.mark.parametrize("framework", PRIMITIVES)
def test_convert_model_refuses_just_the_cases_that_an_eager_run_does(framework, cases, sample_size):
    def run(case):
        result = dltypes.convert_model(case.model, to=framework, verify=False)
        is_traced = all(finding.code != "eager-only" for finding in result.report.findings)
        model = jax.jit(result.model) if framework == "jax" and is_traced else result.model
        try:
            return model(*native(case.data_sets[0][0], framework))
        except dltypes.DLTypesError as error:
            assert not is_traced, error  # Only an eager model may first meet a node in a call.
            raise

    plain = [case for case in cases if is_plain(case)]
    chosen = by_name(random.Random(1).sample(plain, sample_size(3, len(plain))))
    refused = {name for name, case in chosen.items() if is_refused(case, run, framework)}
    assert refused == read("eager")[framework] & chosen.keys()


def test_the_docs_have_the_counts_of_the_list(cases):
    page = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
    neither = {case.name for case in cases if RANDOM.match(case.name)} | {AT_FAULT}
    assert f"| target | right, of {len(cases):,} | refused | wrong |" in page
    for title in ("torch", "JAX", "TensorFlow"):
        refused = read("eager")[title.lower()]
        right = len(cases) - len(refused | neither)
        assert f"| {title} | {right:,} ({right / len(cases):.1%}) | {len(refused)} | 0 |" in page


def test_the_one_case_that_is_set_aside_disagrees_with_onnx_runtime_too(cases):
    (case,) = (case for case in cases if case.name == AT_FAULT)
    (given,), (expected,) = case.data_sets[0]
    (real,) = onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, {"x": given})
    (ours,) = Program(case.model).run(PRIMITIVES["torch"](), [torch.from_numpy(given)], {})
    assert not np.allclose(real, expected, 1e-3, 1e-6)
    np.testing.assert_allclose(ours, real, 1e-3, 1e-6)
