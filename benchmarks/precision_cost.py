"""Fidelity, size and speed of narrow models, beside those that ONNX Runtime's own tools write."""

import logging
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from dltypes import precision
from dltypes.precision.options import GraphFile
from tests.support import published

BATCH, ROUNDS = 16, 15


def batches(data):
    count = len(next(iter(data.values())))
    return [{n: a[at : at + BATCH] for n, a in data.items()} for at in range(0, count, BATCH)]


def ours(dtype):
    def convert(source, path, data):
        np.savez(file := path.with_suffix(".npz"), **data)
        options = ["--dtype", dtype, "--data", file]
        command = [sys.executable, "-m", "dltypes", "convert", source, path, *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    return convert


def their_float16(source, path, data):
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), path)


def their_dynamic(**options):
    return lambda source, path, data: quantization.quantize_dynamic(source, path, **options)


def their_static(source, path, data):
    class Reader(quantization.CalibrationDataReader):
        left = iter(batches(data))

        def get_next(self):
            return next(self.left, None)

    quantization.quantize_static(source, path, Reader(), per_channel=True)


def in_runtime(path):
    options = onnxruntime.SessionOptions()
    # Or one session's idle threads would take the cores from the next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: session.run(None, feeds)


def rows(run, data):
    """Of the first output, without padding."""
    found = np.concatenate([run(feeds)[0] for feeds in batches(data)]).astype(np.float64)
    return found[data["attention_mask"] == 1] if "attention_mask" in data else found


def seconds(run, feeds):
    start = time.perf_counter()
    for each in feeds:
        run(each)
    return time.perf_counter() - start


def compare(title, source, seen, unseen, converters, folder):
    original, first = in_runtime(source), batches(unseen)[:1]
    want = rows(original, unseen)
    one_pass = min(seconds(original, batches(seen)) for _ in range(2))
    for label, convert in converters.items():
        path, start = folder / "narrow.onnx", time.perf_counter()
        path.unlink(missing_ok=True)
        convert(source, path, seen)
        passes = (time.perf_counter() - start) / one_pass
        run = faithful = in_runtime(path)
        if "float16" in label:
            faithful = precision.load(GraphFile(path)).runnable(widen=False).run
        have = rows(faithful, unseen)
        lengths = np.linalg.norm(want, axis=-1) * np.linalg.norm(have, axis=-1)
        cosines = (want * have).sum(-1) / np.maximum(lengths, 1e-300)
        times = np.array([[seconds(f, first) for f in (run, original)] for _ in range(ROUNDS)])
        size = path.stat().st_size / Path(source).stat().st_size
        print(
            f"| {title} | {label} | {cosines.min():.5f} | {np.quantile(cosines, 0.01):.5f} "
            f"| {size:.0%} | {np.divide(*times.min(0)):.2f}x | {passes:.1f} |",
            flush=True,
        )


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(4)
    texts = published.sentences()[:256], published.sentences()[256:384]
    halves = {"dltypes float16": ours("float16"), "ONNX Runtime float16": their_float16}
    integers = {
        "dltypes int8": ours("int8"),
        "`quantize_dynamic`": their_dynamic(),
        "`quantize_dynamic`, per channel": their_dynamic(per_channel=True),
        "`quantize_dynamic`, per channel, uint8": their_dynamic(
            per_channel=True, weight_type=quantization.QuantType.QUInt8
        ),
    }
    static = {"dltypes int8": ours("int8"), "`quantize_static`, per channel": their_static}
    print("| model | converter | worst cosine | 1st percentile | size | latency | passes |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = (published.tokens(published.MINILM, part) for part in texts)
        compare("MiniLM", published.minilm(), *data, halves | integers, folder)
        data = (published.tokens(published.T5, part) for part in texts)
        compare("T5", published.write_t5_encoder(folder / "t5.onnx"), *data, halves, folder)
        data = ({"pixel_values": published.images(32, seed)} for seed in (0, 1))
        compare("ResNet-18", published.write_resnet18(folder / "r.onnx"), *data, static, folder)


if __name__ == "__main__":
    main()
