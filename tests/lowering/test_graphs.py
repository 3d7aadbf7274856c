"""Graphs whose lowering the node tests do not settle, against ONNX Runtime at several sizes."""

import jax
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import torch

import dltypes
from dltypes.lowering.program import Program
from dltypes_torch.primitives import TorchPrimitives
from tests.lowering.graphs import RANDOM, ints, model_of

TARGETS = ("torch", "jax-x64", "tensorflow")
SIZES = ({"n": 1, "m": 4}, {"n": 5, "m": 7}, {"n": 2, "m": 12})


GRAPHS = {
    "integer division": model_of(
        "g (int32[n, m] x) => (int32[n, m] a, int32[n, m] b, int32[n, m] c) {"
        "a = Div(x, k) b = Mod(x, k) c = Mod<fmod=1>(x, k)}",
        k=np.int32(-3),
    ),
    "casts": model_of(
        "g (float[n, m] x) => (int8[n, m] a, bool[n, m] b, float[n, m] c) {"
        "a = Cast<to=3>(x) b = Cast<to=9>(a) h = Cast<to=10>(x) c = Cast<to=1>(h)}"
    ),
    "slices": model_of(
        "g (float[n, m] x) => (float[?, ?] a, float[?, ?] b, float[?, ?] c) {"
        "a = Slice(x, zero, five, one) b = Slice(x, back, far, one, back) c = Slice(x, back, five, one)}",
        zero=ints(0), one=ints(1), five=ints(5), back=ints(-2), far=ints(-(2**63)),
    ),
    "shape arithmetic": model_of(
        "g (float[n, m] x) => (float[?, ?, ?] a, int64[?] b, int64[2] c) {"
        "s = Shape(x) w = Concat<axis=0>(s, minus) e = Equal(w, minus) t = Where(e, three, w)"
        "u = Unsqueeze(x, two) a = Expand(u, t) k = Size(x) b = Range(k, nought, step) c = Div(s, two)}",
        minus=ints(-1), three=ints(3), two=ints(2), nought=np.int64(0), step=np.int64(-3),
    ),
    "same padding": model_of(
        "g (float[n, 2, m] x) => (float[n, ?, ?] a, float[n, ?, ?] b, float[n, ?, ?] c) {"
        'a = Conv<auto_pad="SAME_LOWER", strides=[3], group=2>(x, w)'
        "b = AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1>(x)"
        'c = Pad<mode="reflect">(x, pads)}',
        w=(4, 1, 4), pads=ints(0, 0, 2, 0, 0, 3),
    ),
    "resizing": model_of(
        "g (float[n, 1, m, m] x) => (float[n, 1, ?, ?] a, float[n, 1, ?, ?] b) {"
        'a = Resize<mode="linear">(x, "", scales) s = Shape(x) t = Add(s, more) b = Resize(x, "", "", t)}',
        scales=np.float32([1, 1, 1.5, 0.75]), more=ints(0, 0, 3, -1),
    ),
    "a branch on values": model_of(
        "g (float[n, m] x) => (float[n, m] y) {s = ReduceSum<keepdims=0>(x) c = Greater(s, zero)"
        "y = If(c) <then_branch = a () => (float[n, m] p) {p = Mul(x, w)},"
        "else_branch = b () => (float[n, m] q) {q = Identity(x)}>}",
        zero=np.float32(0), w=(1,),
    ),
    "a branch on a size": model_of(
        "g (float[n, m] x) => (float[n, m] y) {s = Size(x) c = Greater(s, limit)"
        "y = If(c) <then_branch = a () => (float[n, m] p) {p = Neg(x)},"
        "else_branch = b () => (float[n, m] q) {k = Cast<to=1>(s) q = Add(x, k)}>}",
        limit=np.int64(10),
    ),
    "a counted loop": model_of(
        "g (float[n, m] x) => (float[m] y, float[n, m] rows) {"
        "s = Shape(x) count = Gather(s, zero) first = Gather(x, zero)"
        "y, rows = Loop(count, yes, first) <body = b (int64 i, bool on, float[m] v) =>"
        "(bool still, float[m] new, float[m] row) {"
        "still = Identity(on) r = Gather(x, i) new = Add(v, r) row = Mul(new, w)}>}",
        zero=np.int64(0), yes=np.bool_(True), w=(1,),
    ),
    "a loop until a value": model_of(
        'g (float[n, m] x) => (float[n, m] y) {y = Loop("", yes, x) <body = b '
        "(int64 i, bool on, float[n, m] v) => (bool still, float[n, m] new) {"
        "new = Add(v, v) a = Abs(new) top = ReduceMax<keepdims=0>(a) still = Less(top, limit)}>}",
        yes=np.bool_(True), limit=np.float32(1000),
    ),
    "a scan": model_of(
        "g (float[n, m] x) => (float[n] y, float[n, m] all) {first = Gather<axis=1>(x, zero)"
        "y, all = Scan(first, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],"
        "scan_input_directions=[1], body = b (float[n] s, float[n] c) => (float[n] t, float[n] o) {"
        "t = Max(s, c) o = Neg(t)}>}",
        zero=np.int64(0),
    ),
    "the model's own function": model_of(
        "g (float[n, m] x) => (float[n, m] y) {a = own.Leak<slope=0.5>(x) y = own.Leak(a)}"
        '<domain: "own", opset_import: ["": 20]> Leak <slope: float = 0.1> (v) => (r) {'
        "r = LeakyRelu<alpha: float = @slope>(v)}"
    ),
    "layers written as many nodes": model_of(
        "g (float[n, m, 4] x) => (float[n, m, 4] y, float[n, m, 4] z) {p = MatMul(x, w) h = Add(b, p)"
        "u = ReduceMean<axes=[-1]>(h) d = Sub(h, u) q = Pow(d, two) v = ReduceMean<axes=[-1]>(q)"
        "e = Add(v, eps) r = Sqrt(e) t = Div(d, r) s = Mul(t, b) l = Add(s, b)"
        "i = Div(l, root) f = Erf(i) j = Add(f, one) k = Mul(l, j) g = Mul(k, half) a = Neg(g) y = MatMul(a, w)"
        "i2 = Div(l, two) f2 = Erf(i2) j2 = Add(f2, one) k2 = Mul(l, j2) g2 = Mul(k2, half) z = MatMul(g2, w)}",
        11, w=(4, 4), b=(4,),
        **{k: np.float32(v) for k, v in {"two": 2, "eps": 1e-5, "root": 2**0.5, "one": 1, "half": 0.5}.items()},
    ),
}  # fmt: skip


def results_of(model, to, arrays):
    if to == "torch":
        return [x.detach().numpy() for x in model(*map(torch.from_numpy, arrays))]
    with jax.enable_x64():
        return list(map(np.asarray, (model if to == "tensorflow" else jax.jit(model))(*arrays)))


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("name", GRAPHS)
def test_a_traced_graph_computes_what_onnx_runtime_does(name, to):
    model = GRAPHS[name]
    result = dltypes.convert_model(model, to=to, verify=False)
    assert [f.message for f in result.report.findings if f.code == "eager-only"] == []
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (spec,) = dltypes.signature(model).inputs.values()
    for sizes in SIZES:
        shape = [sizes.get(str(dim), dim) for dim in spec.shape]
        x = (RANDOM.standard_normal(shape) * 20).astype(spec.dtype.to("numpy"))
        pairs = zip(results_of(result.model, to, [x]), session.run(None, {"x": x}), strict=True)
        for actual, expected in pairs:
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("name", ["a branch on values", "a counted loop", "a loop until a value"])
def test_control_flow_survives_a_pt2_file(name, tmp_path):
    dltypes.convert_model(GRAPHS[name], tmp_path / "m.pt2", verify=False)
    module, x = torch.export.load(tmp_path / "m.pt2").module(), RANDOM.random((3, 2), np.float32)
    expected = onnxruntime.InferenceSession(GRAPHS[name].SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(module(torch.from_numpy(x))["y"].detach(), expected[0], 1e-5)


def test_a_loop_that_carries_integers_has_a_gradient_in_torch():
    model = model_of(
        "g (float[n] x) => (float y, int64 k, int64[n] counts) {s = Size(x)"
        "y, k, counts = Loop(s, yes, start, zero) <body = b (int64 i, bool on, float v, int64 c) =>"
        "(bool still, float new, int64 more, int64 row) {still = Identity(on) r = Gather(x, c)"
        "t = Mul(r, w) u = ReduceSum<keepdims=0>(t) new = Add(v, u) more = Add(c, one) row = Neg(c)}>}",
        zero=np.int64(0), one=np.int64(1), yes=np.bool_(True), start=np.float32(0), w=(1,),
    )  # fmt: skip
    module = dltypes.convert_model(model, to="torch", verify=False).model
    total, count, counts = module(torch.tensor([1.0, 2.0, 4.0]))
    total.backward()
    assert (module.w.grad.item(), count.item(), counts.tolist()) == (7, 3, [0, -1, -2])
    assert (count.dtype, counts.dtype) == (torch.int64, torch.int64)


def test_a_branch_that_returns_integers_has_a_gradient_in_torch():
    model = model_of(
        "g (float[n] x) => (float[n] y, int64[n] k) {s = ReduceSum<keepdims=0>(x) c = Greater(s, z)"
        "y, k = If(c) <then_branch = a () => (float[n] p, int64[n] i) {p = Mul(x, w) i = Cast<to=7>(x)},"
        "else_branch = b () => (float[n] q, int64[n] j) {q = Identity(x) j = Cast<to=7>(x)}>}",
        z=np.float32(0), w=(1,),
    )  # fmt: skip
    module = dltypes.convert_model(model, to="torch", verify=False).model
    scaled, whole = module(torch.tensor([1.0, 2.5]))
    scaled.sum().backward()
    assert (module.w.grad.item(), whole.tolist(), whole.dtype) == (3.5, [1, 2], torch.int64)


def test_torch_gets_its_own_kernels_for_layers_and_only_for_those():
    result = dltypes.convert_model(GRAPHS["layers written as many nodes"], to="torch", verify=False)
    ops = [str(node.target).split(".")[1:2] for node in result.model.graph.nodes]
    assert [ops.count([op]) for op in ("linear", "layer_norm", "gelu", "erf")] == [1, 1, 1, 1]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize("equation", ["ij,jk->ik", "ij,jk,kl->il"])
def test_a_product_of_integers_wraps_around_in_torch_s_float_kernels(equation, dtype):
    names, limits = "abc"[: equation.count(",") + 1], np.iinfo(dtype)
    model = model_of(
        f"g ({', '.join(f'{dtype}[9, 9] {name}' for name in names)}) => ({dtype}[9, 9] y) {{"
        f' y = Einsum<equation = "{equation}">({", ".join(names)}) }}'
    )
    arrays = RANDOM.integers(limits.min, limits.max, (len(names), 9, 9), dtype, endpoint=True)
    primitives = TorchPrimitives(torch.zeros(()))
    primitives.multiplies_integers = False  # As on CUDA.
    (found,) = Program(model).run(primitives, [*map(torch.from_numpy, arrays)], {})
    np.testing.assert_array_equal(found.numpy(), np.einsum(equation, *arrays), strict=True)


def test_weights_are_parameters_and_the_three_gradients_agree():
    model, x = GRAPHS["layers written as many nodes"], RANDOM.standard_normal((2, 3, 4), np.float32)
    in_torch, in_jax, in_tensorflow = (
        dltypes.convert_model(model, to=to, verify=False) for to in ("torch", "jax", "tensorflow")
    )
    in_torch.model.train()(torch.from_numpy(x))[0].sum().backward()
    expected = {name: p.grad.numpy() for name, p in in_torch.model.named_parameters()}
    assert sorted(expected) == ["b", "w"]
    by_jax = jax.grad(lambda params: in_jax.model(x, params=params)[0].sum())(in_jax.params)
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(in_tensorflow.model(x)[0])
    by_tensorflow = tape.gradient(total, dict(in_tensorflow.model.weights))
    for name, gradient in expected.items():
        np.testing.assert_allclose(by_jax[name], gradient, 1e-3, 1e-4)
        np.testing.assert_allclose(by_tensorflow[name], gradient, 1e-3, 1e-4)


def test_a_torch_result_names_no_device_and_so_follows_its_inputs():
    for name in ("shape arithmetic", "resizing", "same padding"):
        result = dltypes.convert_model(GRAPHS[name], to="torch", verify=False)
        (spec,) = result.signature.inputs.values()
        x = torch.ones([SIZES[1].get(str(dim), dim) for dim in spec.shape], device="meta")
        assert {y.device.type for y in result.model.to("meta")(x)} == {"meta"}


def test_64_bit_integers_pass_exactly_through_a_branch_and_a_loop_in_torch():
    model = model_of(
        "g (int64[n] x) => (int64[n] y, int64 last, int64[n] rows) {s = Size(x) c = Greater(s, one)"
        "y = If(c) <then_branch = a () => (int64[n] p) {p = Add(x, one)},"
        "else_branch = b () => (int64[n] q) {q = Neg(x)}>"
        "last, rows = Scan(one, x) <num_scan_inputs=1, body = d (int64 v, int64 r) =>"
        "(int64 new, int64 row) {new = Add(v, r) row = Neg(new)}>}",
        one=np.int64(1),
    )  # fmt: skip
    x = ints(2**62 + 1, -(2**61) - 3, 5)
    module = dltypes.convert_model(model, to="torch", verify=False).model
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    assert [y.tolist() for y in results_of(module, "torch", [x])] == [y.tolist() for y in expected]


@pytest.mark.parametrize("to", TARGETS)
def test_an_output_need_not_declare_a_type(to):
    model = model_of("g (float[n] x) => (float[n] y, int64[1] s) {y = Relu(x) s = Shape(x)}")
    for output in model.graph.output:
        output.ClearField("type")
    result = dltypes.convert_model(model, to=to, verify=False)
    y, size = results_of(result.model, to, [np.float32([-1, 2])])
    assert (y.tolist(), size.tolist(), size.dtype) == ([0, 2], [2], np.int64)


def test_a_sequence_that_declares_no_type_is_refused():
    model = model_of("g (float[n] x) => (float[n] y) {y = SequenceConstruct(x, x)}")
    model.graph.output[0].ClearField("type")
    with pytest.raises(dltypes.DLTypesError, match="`y` is no tensor, and declares no type"):
        dltypes.convert_model(model, to="torch", verify=False)


@pytest.mark.full
def test_tvm_sorts_narrow_integers(tmp_path):
    model = model_of(
        "g (int8[n, 5] x) => (int8[n, 2] y, int64[n, 2] i) {y, i = TopK(x, two)}", two=ints(2)
    )
    result = dltypes.convert_model(model, tmp_path / "m.so", to="tvm")
    assert [finding.code for finding in result.report.findings] == ["lost-name"]


def test_a_saved_attention_keeps_its_query_heads_apart_from_its_key_heads(tmp_path):
    model = model_of(
        "g (float[1, h, 2, 4] q, float[1, g, 3, 4] k) => (float[1, h, 2, 4] y) {"
        "y = Attention(q, k, k) }",
        opset=23,
    )
    dltypes.convert_model(model, path := tmp_path / "m.pt2", verify=False)
    module = torch.export.load(path).module()
    for heads, groups in ((9, 3), (4, 4), (2, 1)):
        q, k = torch.randn(1, heads, 2, 4), torch.randn(1, groups, 3, 4)
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, k, enable_gqa=True)
        torch.testing.assert_close(module(q, k)["y"], expected)
