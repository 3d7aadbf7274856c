"""Convert a net from the command line. The result is loaded in a new process that cannot import
dltypes, and run at sizes that the conversion never saw."""

import itertools
import os
import pickle
import subprocess
import sys
from functools import cache

import numpy as np

from tests.support import nets

FILES = {"onnx": "m.onnx", "torch": "m.pt2", "jax": "m.jaxexp", "tensorflow": "saved"}
LOADERS = {
    "onnx": """import onnxruntime
session = onnxruntime.InferenceSession(path)
run = lambda x: session.run(["y"], {name: x})[0]""",
    "torch": """import torch
module = torch.export.load(path).module().cpu()
run = lambda x: module(torch.from_numpy(x))["y"].detach().numpy()""",
    "jax": """import jax
exported = jax.export.deserialize(bytearray(open(path, "rb").read()))
run = lambda x: exported.call(x)["y"]""",
    "tensorflow": """import tensorflow as tf
loaded = tf.saved_model.load(path)
run = lambda x: loaded.signatures["serving_default"](**{name: tf.constant(x)})["y"]""",
}
SCRIPT = """import pickle, sys, numpy
sys.modules.update(dict.fromkeys(["dltypes", "dltypes_onnx", "dltypes_torch"]))
path, name, inputs = pickle.load(sys.stdin.buffer)
{}
pickle.dump([numpy.asarray(run(x)) for x in inputs], sys.stdout.buffer)"""

ROUTES = list(itertools.permutations(FILES, 2))


def written_once(write, folder):
    return cache(lambda net, framework: write(net, framework, folder))


def assert_converts(source, expected, to, net, folder, *options):
    name, result = nets.NETS[net][0], folder / FILES[to]
    command = [sys.executable, "-m", "dltypes", "convert", source, result, "--to", to, *options]
    converted = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (converted.returncode, converted.stderr) == (0, ""), converted.stdout
    # A JAX export has no names for its inputs.
    name = "input_0" if source.suffix == ".jaxexp" else name
    ran = subprocess.run(
        [sys.executable, "-c", SCRIPT.format(LOADERS[to])],
        input=pickle.dumps((str(result), name, nets.unseen_inputs(net))),
        env=os.environ | {"NVIDIA_TF32_OVERRIDE": "0"},
        capture_output=True,
        check=False,
    )
    assert ran.returncode == 0, ran.stderr.decode()
    for actual, right in zip(pickle.loads(ran.stdout), expected, strict=True):
        np.testing.assert_allclose(actual, right, 1e-4, 1e-4, strict=True)
