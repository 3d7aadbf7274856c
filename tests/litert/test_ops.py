"""Each builtin op, as ONNX, has LiteRT's values and runs at LiteRT's sizes."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema

from dltypes.core.signature import name_anonymous_dims
from dltypes.core.sizes import sizes_from_shapes
from dltypes.core.spec import with_symbols
from dltypes.files import read_signatures
from dltypes.formats.tflite.operators import BUILTINS
from dltypes.inference.translations import prove_translation
from dltypes_litert.sources import open_provable
from dltypes_litert.to_onnx.op import RULES
from tests.litert.cases import CASES
from tests.litert.oracle import LiteRT

# The number of steps of a loop that does not count by 1 is not followed.
NOTES = {"WHILE 1": {"graph-unchecked", "value-dependent"}}
# LiteRT's kernels do not check these sizes, and read past a tensor where they are wrong.
UNGUARDED = {"MATRIX_SET_DIAG 0", "REVERSE_SEQUENCE 0"}


@pytest.fixture(scope="module")
def litert():
    with LiteRT() as runtime:
        yield runtime


def values_for(inputs, random, change=lambda size: size):
    feeds = {}
    for name, each in inputs.items():
        shape = [change(dim[0]) if isinstance(dim, tuple) else dim for dim in each.dims]
        draw = random.uniform if each.dtype == "float32" else random.integers
        feeds[name] = np.asarray(draw(each.low, each.high, shape)).astype(each.dtype)
    return feeds


def written(name, folder):
    file = CASES[name]()
    path = file.save(folder / "case.tflite")
    return path, file.graphs[0].inputs, name_anonymous_dims(read_signatures(path)[0])


def test_the_builtin_ops_are_those_of_the_schema():
    theirs = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    assert theirs.items() >= dict(enumerate(BUILTINS)).items()


def test_every_rule_has_a_case():
    codes = (code for make in CASES.values() for code in make().model.operatorCodes)
    assert {BUILTINS[code.builtinCode] for code in codes} == RULES.keys()


@pytest.mark.parametrize("name", CASES)
def test_an_op_has_litert_s_values(name, litert, tmp_path):
    path, inputs, signature = written(name, tmp_path)
    with open_provable(path, signature, False) as source:
        model = ir.to_proto(source.export_onnx()).SerializeToString()
    session = onnxruntime.InferenceSession(model)
    has_bytes = any(
        spec.quantization or spec.dtype.bits == 4 for spec in signature.parameters.values()
    )
    for seed in range(3):
        feeds = values_for(inputs, np.random.default_rng(seed))
        pairs = zip(litert.run(path, feeds), session.run(None, feeds), strict=True)
        for (expected, actual), spec in zip(pairs, signature.outputs.values(), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if name.startswith("RANDOM"):
                assert len(np.unique(actual)) == actual.size
            elif spec.quantization:
                assert np.abs(actual.astype(int) - expected).max() <= 1
            elif has_bytes and name.startswith("FULLY"):  # LiteRT rounds the input to bytes.
                assert np.abs(actual - expected).max() <= np.abs(expected).max() / 50
            else:
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_an_op_is_proved_for_the_sizes_at_which_litert_runs_it(name, litert, tmp_path, sample_size):
    path, inputs, signature = written(name, tmp_path)
    with open_provable(path, signature, False) as source:
        proof = prove_translation(source.translation(), signature, ())
    assert {f.code for f in proof.findings} == NOTES.get(name, set())
    random = np.random.default_rng(0)
    changes = [lambda size, by=by: max(size + by, 1) for by in range(-8, 4)]
    changes += [lambda size: int(random.integers(1, size + 3))] * sample_size(6, 60)
    tried = {}
    for change in changes:
        feeds = values_for(inputs, random, change)
        tried[tuple(x.shape for x in feeds.values())] = feeds
    for feeds in tried.values():
        sizes = sizes_from_shapes(signature.inputs, {n: x.shape for n, x in feeds.items()})
        if all(limit.holds(sizes) for limit in proof.signature.constraints):
            specs = (with_symbols(spec, sizes) for spec in proof.signature.outputs.values())
            real = (
                litert.shapes(path, feeds) if sizes else [x.shape for x in litert.run(path, feeds)]
            )
            assert real is not None, sizes
            for spec, shape in zip(specs, real, strict=True):
                assert all(a in (b, None) for a, b in zip(spec.shape, shape, strict=True)), sizes
        elif name not in UNGUARDED:
            real = litert.shapes(path, feeds)
            assert real is None or any(0 in shape for shape in real), sizes
