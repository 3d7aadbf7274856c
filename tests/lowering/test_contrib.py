"""ONNX Runtime's own ops in each target, against its CPU kernels."""

from random import Random

import jax
import numpy as np
import pytest
import torch

import dltypes
from dltypes.lowering.program import Program
from dltypes.lowering.rules import RULES
from dltypes_jax.primitives import JaxPrimitives
from dltypes_tensorflow.primitives import TensorFlowPrimitives
from dltypes_torch.primitives import TorchPrimitives
from tests.mutation import contrib
from tests.mutation.mutations import mutated
from tests.mutation.oracle import Oracle
from tests.mutation.specimens import single
from tests.support.proofs import prove, session_of
from tests.support.releases import since

PRIMITIVES = {
    "torch": lambda: TorchPrimitives(torch.zeros(())),
    "jax": JaxPrimitives,
    "tensorflow": TensorFlowPrimitives,
}
SPECIMENS = contrib.lowered()
OPS = {op: [s for s in SPECIMENS if s.op == op] for op in sorted({s.op for s in SPECIMENS})}
# Older runtimes lack some of their forms, and count a window from another token.
CHANGED = ("ms.GroupQueryAttention", "ms.GatherBlockQuantized", "ms.MatMulNBits")
NEWER = since("onnxruntime", "1.32", "its own ops as they are now")
CASES = [pytest.param(op, marks=NEWER if op in CHANGED else ()) for op in OPS]


def lowered(specimen, framework):
    program = Program(specimen.model())
    weights = {name: dltypes.convert(x, framework, copy=True) for name, x, _ in program.weights()}
    with jax.enable_x64():
        inputs = [dltypes.convert(x, framework, copy=True) for x in specimen.feeds.values()]
        run = lambda *given: program.run(PRIMITIVES[framework](), given, weights)  # noqa: E731
        return dltypes.convert(
            list((jax.jit(run) if framework == "jax" else run)(*inputs)), "numpy"
        )


def assert_same(results, expected, specimen):
    results, expected = list(results), list(expected)
    if any(a.name == "local_window_size" for a in specimen.nodes[0].attribute):
        # What a padding token sees through a window differs between the runtime's own kernels.
        is_token = np.arange(expected[0].shape[1]) <= specimen.tensors["x5"].reshape(-1, 1)
        results[0], expected[0] = results[0][is_token], expected[0][is_token]
    for actual, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-4, 2e-5, err_msg=str(specimen), strict=True)


def test_every_contrib_lowering_has_specimens():
    ops = {title.replace("com.microsoft.", "ms.") for title in RULES if "." in title}
    assert ops <= OPS.keys()


@pytest.mark.parametrize(
    "framework", ["torch", pytest.param("jax", marks=pytest.mark.full), "tensorflow"]
)
@pytest.mark.parametrize("op", CASES)
def test_each_form_of_an_op_is_as_in_onnx_runtime(op, framework, sample_size):
    for specimen in OPS[op] if framework == "torch" else OPS[op][sample_size(-1, 0) :]:
        expected = session_of(specimen.model()).run(None, specimen.feeds)
        assert_same(lowered(specimen, framework), expected, specimen)


def with_dynamic_dims(specimen):
    """Each size above 1 of the inputs is a symbol, unless the node needs a limit on it."""
    limited = set()

    def dim(name, axis, size):
        return size if size < 2 or f"n{size}" in limited else f"n{size}"

    while limits := prove(specimen.model(dim)).signature.constraints:
        limited.update(*(limit.symbols for limit in limits))
    return specimen.model(dim)


@pytest.mark.full
@pytest.mark.parametrize("to", ["torch", "jax-x64", "tensorflow"])
@pytest.mark.parametrize("op", OPS)
def test_each_form_of_an_op_is_traced_with_dynamic_dims(op, to):
    for specimen in OPS[op]:
        result = dltypes.convert_model(with_dynamic_dims(specimen), to=to, verify=False)
        assert [f.message for f in result.report.findings if f.code == "eager-only"] == []
        with jax.enable_x64(), torch.no_grad():
            inputs = dltypes.convert([*specimen.feeds.values()], to.removesuffix("-x64"), copy=True)
            outputs = (jax.jit(result.model) if to == "jax-x64" else result.model)(*inputs)
        expected = session_of(specimen.model()).run(None, specimen.feeds)
        assert_same(dltypes.convert([*outputs], "numpy"), expected, specimen)


@pytest.mark.parametrize("op", CASES)
def test_a_proved_mutant_is_right_or_refused(op, sample_size, oracle):
    random, compared = Random(op), 0
    for _ in range(sample_size(6, 400)):
        mutant = mutated(random, OPS[op])
        if mutant is None or (proof := prove(mutant.model())).findings or proof.limits:
            continue
        expected = oracle.run(mutant.model(), mutant.feeds)
        if isinstance(expected, str) or not all(x.size for x in mutant.tensors.values()):
            continue
        try:
            results = lowered(mutant, "torch")
        except dltypes.DLTypesError as error:
            assert "no lowering" in error.message, str(mutant)
        else:
            assert_same(results, expected.values(), mutant)
            compared += 1
    assert compared >= sample_size(0, 20)


@pytest.fixture(scope="module")
def oracle():
    with Oracle() as server:
        yield server


X, VECTOR = contrib.data(1, 2, 4), contrib.weight(4)


@pytest.mark.parametrize(
    ("specimen", "gap"),
    [
        (
            contrib.group_query(1, 1, 4, [7], local_window_size=3, sliding_window_cache=1),
            "its attribute `sliding_window_cache` at 1",
        ),
        (contrib.group_query(1, 2, 0, [2], causal=0), "its attribute `causal` at 0"),
        (contrib.group_query(1, 2, 0, [2], *[None] * 9, contrib.int32([2])), "its input 16"),
        (single("QuickGelu", X, beta=2.0), "its attribute `beta`"),
        (single("SkipLayerNormalization", X, X, VECTOR, outputs=2), "its output 1"),
    ],
)
def test_what_is_not_lowered_is_refused_by_name(specimen, gap):
    with pytest.raises(dltypes.ConversionError) as raised:
        dltypes.convert_model(specimen.model(), to="torch", verify=False)
    (finding,) = raised.value.report.errors
    assert finding.code == "no-lowering"
    assert f"has no lowering for {gap}, at `node`" in finding.message
