"""Small models, and what ONNX's own evaluator makes of them in true 16-bit arithmetic."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
from onnx import parser
from onnx.reference import ReferenceEvaluator

from dltypes import dtype as dtype_of
from dltypes import precision, signature
from dltypes.converting.precision_options import narrowing_from
from dltypes.precision.options import GraphFile
from dltypes.verify.samples import hold_out, split
from tests.support.releases import tensor_proto


def _loaded(model, data, folder):
    onnx.save(model, path := folder / "m.onnx")
    return precision.load(GraphFile(path)), split(data, signature(path)) if data else ()


def judged(model, data, folder, dtype=None):
    """In this process, which is quicker than `check`."""
    net, batches = _loaded(model, data, folder)
    found = net.judge(dtype and dtype_of(dtype), batches).findings
    return [(finding.code, finding.where) for finding in found]


def narrowed(
    model,
    data,
    folder,
    dtype="float16",
    keep=(),
    cast_io=False,
    int32_inputs=False,
    min_cosine=None,
    max_error=None,
):
    """In this process too. The model is None if it was refused."""
    net, batches = _loaded(model, data, folder)
    calibration, held_out = hold_out(batches)
    narrowing = narrowing_from(dtype, min_cosine, max_error, keep, cast_io, int32_inputs)
    narrowing = replace(narrowing, calibration=calibration, held_out=held_out)
    measured = net.narrow(narrowing, path := folder / "n.onnx", "n.data")
    if any(finding.severity == "error" for finding in measured.findings):
        return None, measured
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path), measured


def ran(model, feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def model_of(text, opset=18, **weights):
    """A tuple stands for seeded weights of that shape, and a float for a float32 constant."""
    random = np.random.default_rng(0)
    imports = f'"": {opset}' + ', "com.microsoft": 1' * ("com.microsoft" in text)
    model = parser.parse_model(f"<ir_version: 9, opset_import: [{imports}]> {text}")
    for name, value in weights.items():
        if isinstance(value, tuple):
            fan_in = value[0] if len(value) == 2 else np.prod(value[1:])
            value = (random.standard_normal(value) / np.sqrt(fan_in)).astype(np.float32)
        array = np.array(value, np.float32) if type(value) is float else np.asarray(value)
        model.graph.initializer.append(tensor_proto(array, name))
    for graph in graphs(model.graph):
        for node in graph.node:
            node.name = f"{node.op_type}_{node.output[0]}"
    return model


def graphs(graph):
    yield graph
    for node in graph.node:
        for entry in node.attribute:
            if entry.HasField("g"):
                yield from graphs(entry.g)


def normal(*shape, seed=1, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def evaluated(model, feeds):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def worst_cosine(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    return ((a * b).sum(-1) / np.maximum(lengths, 1e-300)).min()


def dtypes_by_node(model):
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True, check_type=True)
    everything = list(graphs(inferred.graph))
    values = (v for graph in everything for v in (*graph.value_info, *graph.output))
    names = {v.name: onnx.TensorProto.DataType.Name(v.type.tensor_type.elem_type) for v in values}
    return {node.name: names[node.output[0]].lower() for g in everything for node in g.node}


def rms_net(gain):
    """With a gain of 300, the squares pass 65504."""
    return model_of(
        """g (float[n, 48] x) => (float[n, 48] y) {
            h = MatMul(x, w1)  big = Mul(h, gain)  square = Mul(big, big)
            mean = ReduceMean(square, last)  rms = Sqrt(mean)  normed = Div(big, rms)
            y = MatMul(normed, w2) }""",
        w1=(48, 48),
        w2=(48, 48),
        gain=float(gain),
        last=[-1],
    )


def detector(layout="last"):
    """Boxes in pixels, and two scores beside them."""
    weights = normal(6, 16, 1, 1, seed=3) / 4
    weights[:4] *= 200
    perm, axis, shape = (
        ("0, 2, 3, 1", 3, "8, 8, 6") if layout == "last" else ("0, 1, 2, 3", 1, "6, 8, 8")
    )
    return model_of(
        f"""g (float[n, 16, 8, 8] x) => (float[n, {shape}] y) {{
            h = Conv(x, w, b)  t = Transpose<perm = [{perm}]>(h)
            box, logit = Split<axis = {axis}>(t, parts)  score = Sigmoid(logit)
            y = Concat<axis = {axis}>(box, score) }}""",
        w=weights,
        b=np.array([320] * 4 + [0, 0], "f4"),
        parts=[4, 2],
    )


def attention(mask_value, how="Mul"):
    bias = "hidden = Sub(one, kept)  bias = Mul(hidden, low)"
    if how == "Where":
        bias = "is_kept = Cast<to = 9>(kept)  bias = Where(is_kept, zero, low)"
    return model_of(
        f"""g (int64[n, s] ids, int64[n, s] mask) => (float[n, s, 40] y) {{
            x = Gather(table, ids)  q = MatMul(x, wq)  k = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(q, k)  rows = Unsqueeze(mask, second)  kept = Cast<to = 1>(rows)
            {bias}  biased = Add(scores, bias)  p = Softmax(biased)  mixed = MatMul(p, x)
            y = MatMul(mixed, wo) }}""",
        table=normal(50, 40) / 2,
        wq=(40, 40),
        wo=(40, 40),
        second=[1],
        one=1.0,
        zero=0.0,
        low=float(mask_value),
    )


def tokens(count=24, seed=1):
    random = np.random.default_rng(seed)
    mask = np.arange(9) < random.integers(2, 10, (count, 1))
    return {"ids": random.integers(0, 50, (count, 9)), "mask": mask.astype(np.int64)}


def conv_net():
    return model_of(
        """g (float[n, 3, 12, 12] x) => (float[n, 10] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  r = Relu(a)
            b = Conv<pads = [1, 1, 1, 1]>(r, w2)  s = Add(b, r)  t = Relu(s)
            p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(t)  m = GlobalAveragePool(p)
            f = Flatten(m)  y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(f, w3, b3) }""",
        w1=(32, 3, 3, 3),
        b1=normal(32) / 9,
        w2=(32, 32, 3, 3),
        w3=(10, 32),
        b3=normal(10) / 9,
    )
