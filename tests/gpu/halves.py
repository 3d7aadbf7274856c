"""Small computations in a 16-bit float, as ONNX graphs and in torch, and a device's results."""

import numpy as np

from tests.support.releases import tensor_proto
from tests.support.tensors import numpy_dtype, onnx, onnxruntime, torch

CODES = {"float32": 1, "float16": 10, "bfloat16": 16}
# The nodes, from `x` and `w` to `y`; the same in torch; and the shapes of `x` and `w`.
CASES = {
    "elementwise": (
        "a = Mul(x, x)  b = Add(a, w)  c = Mul(b, x)  y = Sub(c, a)",
        lambda x, w: (x * x + w) * x - x * x,
        [(512, 64), (64,)],
    ),
    "Div": ("y = Div(x, w)", lambda x, w: x / w, [(512, 64), (64,)]),
    "MatMul": ("y = MatMul(x, w)", lambda x, w: x @ w, [(512, 128), (128, 64)]),
    "Conv": ("y = Conv(x, w)", lambda x, w: torch.conv2d(x, w), [(4, 16, 16, 16), (16, 16, 3, 3)]),
    "Softmax": ("a = Add(x, w)  y = Softmax(a)", lambda x, w: (x + w).softmax(-1), [(512, 64)] * 2),
    "ReduceMean": (
        "a = Mul(x, w)  y = ReduceMean(a, last)",
        lambda x, w: (x * w).mean(-1, keepdim=True),
        [(512, 256), (256,)],
    ),
    "LayerNormalization": (
        "y = LayerNormalization(x, w)",
        lambda x, w: torch.layer_norm(x, [64], w),
        [(512, 64), (64,)],
    ),
    "norm": (
        "a = Mul(x, w)  b = Mul(a, a)  c = ReduceMean(b, last)  d = Sqrt(c)  y = Div(a, d)",
        lambda x, w: x * w / ((x * w) * (x * w)).mean(-1, keepdim=True).sqrt(),
        [(16, 48), (48,)],
    ),
}


def operands(case, dtype):
    """As float32, with values that the dtype holds."""
    random = np.random.default_rng(0)
    drawn = (random.standard_normal(shape) for shape in CASES[case][2])
    return [array.astype(numpy_dtype(dtype)).astype(np.float32) for array in drawn]


def graph(case, dtype, w):
    """It takes and returns float32, which any session can."""
    nodes, _, (shape, _) = CASES[case]
    code, unknown = CODES[dtype], ", ".join("?" * len(shape))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 22]>
        g (float[n, {", ".join(map(str, shape[1:]))}] given) => (float[{unknown}] result) {{
            x = Cast<to = {code}>(given)  {nodes}  result = Cast<to = 1>(y) }}"""
    )
    weights = {"w": w.astype(numpy_dtype(dtype))} | ({"last": [-1]} if "last" in nodes else {})
    for name, array in weights.items():
        model.graph.initializer.append(tensor_proto(np.asarray(array), name))
    return model


def in_torch(case, dtype, x, w, device):
    given = (torch.from_numpy(array).to(device, getattr(torch, dtype)) for array in (x, w))
    return CASES[case][1](*given).float().cpu().numpy()


def in_onnx(model, feeds, device):
    """ONNX Runtime's CPU provider would compute in float32, so there it is ONNX's own evaluator."""
    if device == "cpu":
        from onnx.reference import ReferenceEvaluator

        with np.errstate(all="ignore"):
            return ReferenceEvaluator(model).run(None, feeds)[0]
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(),
        options,
        [("CUDAExecutionProvider", {"use_tf32": 0})],
        enable_fallback=False,
    )
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    return session.run(None, feeds)[0]


def computed(framework, case, dtype, x, w, device):
    if framework == "torch":
        return in_torch(case, dtype, x, w, device)
    return in_onnx(graph(case, dtype, w), {"given": x}, device)


def transformer(fault):
    """A block in plain ops, sound in float32. `fault` says where it leaves float16's range."""

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.up, self.down = (
                torch.nn.Linear(*sizes) for sizes in ((32, 96), (32, 64), (64, 32))
            )
            self.register_buffer("hidden", torch.ones(12, 12).triu(1))
            self.register_buffer("lowest", torch.tensor(-1e9 if fault == "mask" else -1e4))

        def forward(self, x):
            h = x * (500 if fault == "norm" else 2)
            h = h * torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-4)
            q, k, v = self.qkv(h).chunk(3, -1)
            gain = 200 if fault == "scores" else 1
            scores = (q * gain) @ (k * gain).mT / (gain * 6) / gain
            hidden = self.hidden * (x[..., :1] != 0)  # Or the exporter would fold the product.
            x = x + (scores + hidden * self.lowest).softmax(-1) @ v
            gain = 60_000 if fault == "mlp" else 1
            return x + self.down(self.up(x).relu() * gain) / gain

    torch.manual_seed(0)
    return Block().eval()
