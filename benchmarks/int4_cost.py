"""SmolLM2-135M in int4, beside what ONNX Runtime's `MatMulNBitsQuantizer` writes."""

import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from transformers import AutoConfig, AutoTokenizer

from tests.support import published

LENGTH, SEEN, UNSEEN, ROUNDS = 128, 44, 14, 40


def texts():
    """Rows of running text. The unseen ones come from other sentences."""
    ids = AutoTokenizer.from_pretrained(published.SMOLLM)(" ".join(published.sentences()))
    rows = np.reshape(ids["input_ids"][: (SEEN + UNSEEN) * LENGTH], (-1, LENGTH))
    return rows[:SEEN], rows[SEEN:]


def feeds_of(ids):
    config = AutoConfig.from_pretrained(published.SMOLLM)
    empty = np.zeros((len(ids), config.num_key_value_heads, 0, config.head_dim), np.float32)
    layers = range(config.num_hidden_layers)
    cache = {f"past_key_values.{n}.{part}": empty for n in layers for part in ("key", "value")}
    positions = np.tile(np.arange(ids.shape[1]), (len(ids), 1))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": positions, **cache}


def convert(*arguments):
    command = [sys.executable, "-m", "dltypes", "convert", *map(str, arguments)]
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def write_peer(source, path):
    start = time.perf_counter()
    peer = MatMulNBitsQuantizer(
        onnx.load(source), block_size=32, is_symmetric=True, accuracy_level=4
    )
    peer.process()
    onnx.save(peer.model.model, path)
    return time.perf_counter() - start


def log_probabilities(session, ids):
    logits = session.run(["logits"], feeds_of(ids[None]))[0][0].astype(np.float64)
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def next_step(session, ids):
    """The inputs for the last token, after the others."""
    names = [output.name for output in session.get_outputs()]
    found = dict(zip(names, session.run(None, feeds_of(ids[None, :-1])), strict=True))
    cache = {n.replace("present", "past_key_values"): x for n, x in found.items() if n != "logits"}
    whole = feeds_of(ids[None])
    return whole | cache | {name: whole[name][:, -1:] for name in ("input_ids", "position_ids")}


def compare(paths, unseen):
    sessions = {label: onnxruntime.InferenceSession(path) for label, path in paths.items()}
    source = next(iter(sessions.values()))
    divergences, agreements, seconds = ({label: [] for label in paths} for _ in range(3))
    for ids in unseen:
        want = log_probabilities(source, ids)
        for label, session in sessions.items():
            have = log_probabilities(session, ids)
            divergences[label].append((np.exp(want) * (want - have)).sum(-1).mean())
            agreements[label].append((want.argmax(-1) == have.argmax(-1)).mean())
    step = next_step(source, unseen[0])
    for label, session in [*sessions.items()] * 3:
        time.sleep(0.2)  # The threads of the last session spin for a while.
        for _ in range(ROUNDS):
            start = time.perf_counter()
            session.run(None, step)
            seconds[label].append(time.perf_counter() - start)
    weights = next(iter(paths.values())).stat().st_size / 4
    print("| model | KL divergence | top-1 agreement | bits per weight | decoding step |")
    print("| --- | --- | --- | --- | --- |")
    for label, path in paths.items():
        print(
            f"| {label} | {np.mean(divergences[label]):.3f} | {np.mean(agreements[label]):.1%} "
            f"| {8 * path.stat().st_size / weights:.2f} | {1e3 * min(seconds[label]):.1f} ms |"
        )


def main():
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(4)
    seen, unseen = texts()
    with tempfile.TemporaryDirectory() as name:
        source, ours, theirs = (Path(name, f"{stem}.onnx") for stem in ("source", "ours", "theirs"))
        np.savez(data := Path(name, "data.npz"), **feeds_of(seen))
        convert(f"hf://{published.SMOLLM}", source)
        took = convert(source, ours, "--dtype", "int4", "--data", data), write_peer(source, theirs)
        compare({"float32": source, "dltypes int4": ours, "`MatMulNBitsQuantizer`": theirs}, unseen)
        print("\nThe conversions took {:.0f} s and {:.0f} s.".format(*took))


if __name__ == "__main__":
    main()
