"""Sound files to start from, each written by its own framework.

They are laid out as `GROUP/NUMBER/model.SUFFIX`, and each group gets an equal share of the cases.
"""

import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from random import Random

import numpy as np

import dltypes
from scripts.fuzz import values
from tests.support import graphs, models

_STORED = Path(__file__).parents[2] / "tests" / "stored"


class Seeds:
    def __init__(self, folder: Path, made: Callable[[str], Path], thorough: bool) -> None:
        self.folder, self.made, self.thorough = folder, made, thorough
        self._count = 0

    def new(self, group: str, suffix: str) -> Path:
        self._count += 1
        (folder := self.folder / group / f"{self._count:04}").mkdir(parents=True)
        return folder / f"model{suffix}"

    def copy(self, kind: str, suffix: str) -> None:
        source = self.made(kind)
        (shutil.copytree if source.is_dir() else shutil.copy)(source, self.new(kind, suffix))


def write_seeds(
    parser: str, folder: Path, thorough: bool, made: Callable[[str], Path] | None = None
) -> None:
    """`made` gives the test suite's model in a format. `thorough` adds seeds that take time."""
    with tempfile.TemporaryDirectory() as scratch:
        made = made or (lambda kind: models.WRITERS[kind](Path(scratch)))
        PARSERS[parser](Seeds(folder, made, thorough))


def _specs(seeds: Seeds) -> None:
    rng = Random(0)
    for make in (values.spec, values.limit, values.dim):
        for _ in range(300 if seeds.thorough else 20):
            seeds.new(make.__name__, ".txt").write_text(make(rng))


def _contracts(seeds: Seeds) -> None:
    import onnx

    twin = graphs.parsed("float[batch, seq] x", "y = Concat<axis = 1>(x, x)", "float[batch, ?] y")
    fitting = (
        'version = 1\nrequire = ["1 <= batch <= 64", "seq % 2 == 0 or seq >= batch"]\n'
        '[inputs]\nx = "float32[batch, seq]"\n[outputs]\ny = {spec = "floating[batch, 2*seq]"}\n'
    )
    files = sorted([*_STORED.glob("contract-*"), *_STORED.glob("signature-*")])
    stored = [(file.suffix, file.read_text()) for file in files]
    signature = json.dumps(dltypes.signature(twin).to_dict())
    for suffix, text in [*stored, (".toml", fitting), (".json", signature)]:
        (path := seeds.new(suffix[1:], suffix)).write_text(text)
        onnx.save(twin, path.with_name("twin.onnx"))


_GRAPHS = (
    (
        "float[n, 3, h, w] x",
        "a = Conv<strides = [2, 2]>(x, W(4, 3, 3, 3)) b = MaxPool<kernel_shape = [2, 2]>(a) "
        "c = Resize(b, , [1.0, 1.0, 2.0, 2.0]) d = Pad(c, [0, 0, 1, 1, 0, 0, 1, 1]) y = Flatten(d)",
    ),
    (
        "float[n, m] x, int64[k] i",
        "s = Shape(x) l = Gather(s, 1) r = Range(0, l, 1) e = Expand(r, s) t = Tile(e, [2, 1]) "
        "u = Slice(t, [0], [5], [1]) a, b = Split<num_outputs = 2>(u) y = Reshape(a, [-1, 2])",
    ),
    (
        "float[n, 4] x, bool c",
        "z = If<then_branch = t () => (float[n, 4] p) {p = Relu(x)}, "
        "else_branch = e () => (float[n, 4] q) {q = MatMul(x, W(4, 4))}>(c) "
        "y = Loop<body = b (int64 i, bool go, float[n, 4] v) => (bool on, float[n, 4] w) "
        "{on = Identity(go) w = Add(v, z)}>(3, c, z)",
    ),
    (
        "uint8[n, 2] x",
        "f = DequantizeLinear(x, [0.5, 0.25]) g = Gelu(f) y = QuantizeLinear(g, 0.5)",
    ),
)


def _protobuf(seeds: Seeds) -> None:
    import onnx
    import tensorflow as tf

    for inputs, body in _GRAPHS:
        model = graphs.parsed(inputs, body)
        onnx.helper.set_model_props(model, {"dltypes.require": '["n <= 64"]'})
        onnx.save(model, seeds.new("graphs", ".onnx"))
        external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(model, seeds.new("graphs", ".onnx"), **external)
    seeds.copy("savedmodel", ".saved")
    (folder := seeds.new("checkpoints", ".checkpoint")).mkdir()
    tensors = {"w": tf.ones((2, 3)), "steps": tf.constant(7), "label": tf.constant("a")}
    tf.train.Checkpoint(**{k: tf.Variable(v) for k, v in tensors.items()}).write(
        f"{folder}/weights"
    )
    if seeds.thorough:
        from tests.support.node_cases import node_cases, variant

        seeds.copy("onnx", ".onnx")
        for form in ("constant", "symbolic"):
            for case in node_cases():
                if (model := variant(case, form)[0]).ByteSize() < 10_000:
                    onnx.save(model, seeds.new(form, ".onnx"))


def _flatbuffer(seeds: Seeds) -> None:
    seeds.copy("jax", ".jaxexp")
    seeds.copy("tflite", ".tflite")
    if seeds.thorough:
        import keras
        import tensorflow as tf

        model = keras.Sequential([keras.Input((4, 4, 2)), keras.layers.Conv2D(3, 2)])
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: [[np.ones((1, 4, 4, 2), np.float32)]]
        converter.inference_input_type = converter.inference_output_type = tf.int8
        seeds.new("tflite", ".tflite").write_bytes(converter.convert())


_ARRAYS = {
    "w": np.ones((4, 3), np.float32),
    "steps": np.arange(5),
    "scalar": np.array(2.0),
    "empty": np.ones((0, 2), np.float16),
    "mask": np.ones(3, bool),
}


def _safetensors(seeds: Seeds) -> None:
    from safetensors.numpy import save_file

    save_file(_ARRAYS, seeds.new("single", ".safetensors"), {"format": "pt", "head": "w"})
    index = seeds.new("sharded", ".safetensors.index.json")
    shard_of = {name: f"part{number % 2}.safetensors" for number, name in enumerate(_ARRAYS)}
    for shard in set(shard_of.values()):
        save_file(
            {n: a for n, a in _ARRAYS.items() if shard_of[n] == shard}, index.with_name(shard)
        )
    index.write_text(json.dumps({"metadata": {"total_size": 99}, "weight_map": shard_of}))


def _pt2(seeds: Seeds) -> None:
    seeds.copy("pt2", ".pt2")
    if seeds.thorough:
        import torch

        def forward(self, x, extras, *, times):
            count = extras["count"].item()
            torch._check(count <= 9)
            return {"y": self.layer(x[::2]) * times, "more": (torch.zeros(count), x.shape[0])}

        model = models.module(forward, layer=torch.nn.Linear(2, 2))
        examples = torch.ones(6, 2), {"count": torch.tensor(3)}
        dims = {
            "x": {0: 2 * torch.export.Dim("n", max=9)},
            "extras": {"count": None},
            "times": None,
        }
        models.save_program(seeds.new("pt2", ".pt2"), model, examples, dims, kwargs={"times": 2})


def _archives(seeds: Seeds) -> None:
    seeds.copy("keras", ".keras")
    np.savez(seeds.new("numpy", ".npz"), **_ARRAYS)
    np.savez_compressed(seeds.new("numpy", ".npz"), t=_ARRAYS["w"].T, big=np.ones(3, ">f4"))
    np.save(seeds.new("numpy", ".npy"), _ARRAYS["w"])


PARSERS: dict[str, Callable[[Seeds], None]] = {
    "specs": _specs,
    "contracts": _contracts,
    "protobuf": _protobuf,
    "flatbuffer": _flatbuffer,
    "safetensors": _safetensors,
    "pt2": _pt2,
    "archives": _archives,
}
