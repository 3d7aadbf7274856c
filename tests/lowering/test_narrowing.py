"""To JAX's default mode: 32 bits at the interface, and 64 inside unless all is proved to fit."""

import itertools
import re

import jax
import numpy as np
import onnxruntime
import pytest

import dltypes
from dltypes.lowering.program import Program
from dltypes.lowering.ranges import Range, RangeAnalysis
from dltypes_jax.primitives import JaxPrimitives
from tests.lowering.graphs import ints, model_of
from tests.support.reports import codes

WIDE = model_of(
    """g (int64[n] ids, float[n] x) => (
        int64[n] hash, int64[n] product, int64 total, int64 last, int64[n] found, int64[1] top,
        uint64[n] bits, float[n] rest, double[n] time, int64[n] whole
    ) {
        product = Mul(ids, prime)  hash = Mod(product, buckets)  total = ReduceSum<keepdims=0>(ids)
        last = Scan(one, ids) <num_scan_inputs=1, body = b (int64 v, int64 i) => (int64 new) {
            new = Mul(v, i)
        }>
        found = Gather(table, hash)  top = ArgMax(product)  bits = Cast<to=13>(ids)
        d = Cast<to=11>(x)  scaled = Mul(d, w)  time = Add(scaled, epoch)
        back = Sub(time, epoch)  rest = Cast<to=1>(back)  whole = Cast<to=7>(time)
    }""",
    prime=np.int64(1000003), buckets=np.int64(97), one=np.int64(1), table=np.arange(97) << 33,
    epoch=np.float64(3e9), w=np.float64([1 + 2**-30]),
)  # fmt: skip
IDS, X = np.int32([2**31 - 1, 30000, -7]), np.float32([0.25, -3, 100])


def assert_right(results, model, *inputs):
    """In its own dtype, which may be a narrower one only if the values are the same in it."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    ports = dltypes.signature(model).inputs.items()
    feeds = {n: x.astype(spec.dtype.name) for (n, spec), x in zip(ports, inputs, strict=True)}
    assert [np.asarray(y).tolist() for y in results] == [
        y.tolist() for y in session.run(None, feeds)
    ]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "m.jaxexp"
    return dltypes.convert_model(WIDE, path, verify=False), path


def test_a_file_computes_in_64_bits_and_is_called_without_them(wide):
    exported = jax.export.deserialize(bytearray(wide[1].read_bytes()))
    assert [aval.dtype.name for aval in exported.in_avals] == ["int32", "float32"]
    assert_right(exported.call(IDS, X).values(), WIDE, IDS, X)
    assert not jax.config.jax_enable_x64


def test_only_outputs_that_are_proved_to_fit_are_narrowed(wide):
    results = jax.eval_shape(wide[0].model, IDS, X)
    dtypes = {name: spec.dtype.name for name, spec in wide[0].signature.outputs.items()}
    assert [y.dtype.name for y in results] == list(dtypes.values())
    assert [name for name, dtype in dtypes.items() if "32" in dtype] == ["hash", "top", "rest"]
    (warning,) = (f.message for f in wide[0].report.findings if f.code == "narrowed")
    assert warning.endswith("tensors of `ids: int64`, `hash: int64`, `top: int64`")


def test_the_live_function_is_right_eagerly_compiled_and_batched(wide):
    model, params = wide[0].model, wide[0].params
    assert_right(model(IDS.astype(np.int64), X), WIDE, IDS, X)
    assert_right(jax.jit(model)(IDS, X, params=params), WIDE, IDS, X)
    rows = jax.vmap(jax.jit(model), (0, None))(np.stack([IDS * 0, IDS]), X)
    assert_right([np.asarray(y)[1] for y in rows], WIDE, IDS, X)


def test_it_is_differentiated_in_64_bits():
    model = model_of(
        "g (float[n] x) => (float[n] y) {d = Cast<to=11>(x) a = Mul(d, w) b = Sub(a, d)"
        "c = Mul(b, d) y = Cast<to=1>(c)}",
        w=np.float64([1 + 2**-30]),
    )
    result = dltypes.convert_model(model, to="jax", verify=False)

    def loss(x, params):
        return result.model(x, params=params)[0].sum()

    for derive in (jax.grad, lambda f, at: jax.jit(jax.jacfwd(jax.jit(f), at[0]))):
        by_x = jax.tree.leaves(derive(loss, (0, 1))(X, result.params))[0]
        np.testing.assert_allclose(by_x, 2 * X * 2**-30, 1e-6)
    assert jax.grad(loss, 1)(X, result.params)["w"].item() == (X**2).sum()
    assert "narrowed" not in codes(result.report)


@pytest.mark.parametrize(
    ("ids", "x", "words"),
    [
        (ints(1, 2**31), X[:2], "`ids` holds 2147483648, which does not fit int32"),
        (IDS, np.float64([1, 1e39, np.inf]), "`x` holds 1e\\+39, which does not fit float32"),
    ],
)
def test_an_input_that_does_not_fit_is_an_error(wide, ids, x, words):
    with pytest.raises(dltypes.DLTypesError, match=words) as caught:
        wide[0].model(ids, x)
    assert "jax-x64" in caught.value.hint


def test_a_traced_64_bit_input_keeps_its_bits():
    model = model_of("g (int64[n] i) => (int64[n] y) {y = Max(i, zero)}", zero=np.int64(0))
    function = jax.jit(dltypes.convert_model(model, to="jax", verify=False).model)
    assert function(IDS)[0].dtype == np.int32
    with jax.enable_x64():
        assert function(ints(2**40))[0].tolist() == [2**40]


def test_arithmetic_on_sizes_does_not_wrap_in_a_file(tmp_path):
    model = model_of(
        "g (float[n] x) => (int64[1] y, float[1] z) {s = Shape(x) p = Mul(s, big) y = Mod(p, few)"
        "z = Cast<to=1>(p)}",
        big=ints(2**30 + 1), few=ints(1001),
    )  # fmt: skip
    dltypes.convert_model(model, tmp_path / "m.jaxexp", verify=False)
    exported = jax.export.deserialize(bytearray((tmp_path / "m.jaxexp").read_bytes()))
    assert_right(exported.call(X).values(), model, X)


def test_an_op_may_be_exported_both_in_32_bits_and_in_64(tmp_path):
    """The Relu is traced once before the product turns out to need all its bits, and once after."""
    model = model_of(
        """g (float[n] x, int64[n] ids) => (float[n] y, int64[n] product) {
            y = Relu(x)  product = Mul(ids, ids)
        }"""
    )
    dltypes.convert_model(model, path := tmp_path / "m.jaxexp", verify=False)
    results = jax.export.deserialize(bytearray(path.read_bytes())).call(X, IDS)
    assert_right(results.values(), model, X, IDS)


def test_a_graph_whose_integers_are_indices_has_no_64_bits():
    model = model_of(
        "g (int64[b, n] ids, int64[b, n] mask) => (float[b, n] y, int64[b] best, int64[b] count) {"
        "s = Shape(ids) length = Gather(s, one) places = Range(zero, length, one)"
        "p = Gather(table, places) t = Gather(table, ids) sum = Add(t, p) m = Cast<to=9>(mask)"
        "y = Where(m, sum, p) best = ArgMax<axis=1, keepdims=0>(y) ones = Cast<to=7>(m)"
        "count = ReduceSum<keepdims=0>(ones, last)}",
        zero=np.int64(0), one=np.int64(1), last=ints(-1), table=(100,),
    )  # fmt: skip
    result, ids = dltypes.convert_model(model, to="jax", verify=False), np.ones((2, 3), np.int32)
    assert not re.search(r"[iuf]64|int64|float64", str(jax.make_jaxpr(result.model)(ids, ids)))
    assert [spec.dtype.bits for spec in result.signature.outputs.values()] == [32] * 3


@pytest.mark.parametrize(
    "nodes",
    [
        *(f"y = {op}(a, b)" for op in "Add Sub Mul Div Mod Max Min".split()),
        *(f"y = Bitwise{op}(a, b)" for op in ("And", "Or", "Xor")),
        *(f"y = {op}(a)" for op in "Neg Abs BitwiseNot ReduceSum ReduceProd ReduceMin".split()),
    ],
)
def test_a_range_holds_every_value(nodes):
    """For each pair of small ranges, with every pair of their values."""
    model = model_of(f"g (int64[n] a, int64[n] b) => (int64[?] y) {{{nodes}}}")
    session, program = onnxruntime.InferenceSession(model.SerializeToString()), Program(model)
    seen = []

    class Recorded(RangeAnalysis):
        def fits(self, x):
            seen.append(self.range_of(x))
            return True

    ends = [Range(-9, -2), Range(-4, 7), Range(0, 1), Range(3, 8)]
    for first, second in itertools.product(ends, ends):
        pairs = itertools.product(*(range(low, high + 1) for low, high in (first, second)))
        a, b = np.array([pair for pair in pairs if pair[1]]).T[:, :: 5 if "Prod" in nodes else 1]
        analysis = Recorded({"a": first, "b": second}, is_narrow=False)
        with jax.enable_x64():
            jax.eval_shape(
                lambda *given, own=analysis: program.run(JaxPrimitives(), given, {}, None, own),
                a,
                b,
            )
        (y,) = session.run(None, {"a": np.array(a), "b": np.array(b)})
        assert seen[-1].low <= y.min() <= y.max() <= seen[-1].high, (first, second)
