"""Every route on three kinds of net, from the command line. Each result is loaded in a new process
that cannot import dltypes, and run at sizes that the conversion never saw."""

import itertools
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from dltypes.system.worker import Worker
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
# Between them these have each framework at one end.
QUICK = {("onnx", "torch", "recurrent"), ("jax", "tensorflow", "transformer")}
# The packages that write and read each source.
NEEDS = {
    "onnx": ("torch", "onnxscript"),
    "torch": ("torch", "onnxscript"),
    "jax": ("jax", "flax"),
    "tensorflow": ("tensorflow", "tf2onnx"),
}


def write_without_a_gpu(*arguments):
    """Or the expected values would be TF32's, and Keras would write cuDNN's own ops."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("JAX_PLATFORMS", "cpu")
        with Worker("the source's framework") as worker:
            return worker.call(nets.write, *arguments)


@pytest.fixture(scope="module")
def sources(tmp_path_factory, pytestconfig):
    folder, made = tmp_path_factory.mktemp("sources"), {}
    write = write_without_a_gpu if pytestconfig.getoption("--gpu") else nets.write

    def get(net, framework):
        if (net, framework) not in made:
            made[net, framework] = write(net, framework, folder)
        return made[net, framework]

    return get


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


@pytest.mark.parametrize(
    ("source", "to", "net"),
    [
        pytest.param(*route, net, marks=() if (*route, net) in QUICK else pytest.mark.full)
        for route in ROUTES
        for net in nets.NETS
    ],
)
def test_a_route_gives_a_native_model_that_runs_at_other_sizes(source, to, net, sources, tmp_path):
    assert_converts(*sources(net, source), to, net, tmp_path)


@pytest.mark.parametrize("net", nets.NETS)
@pytest.mark.parametrize(
    ("source", "to"),
    [
        pytest.param(source, to, marks=pytest.mark.gpu(to, needs=("onnxruntime", *NEEDS[source])))
        for source, to in ROUTES
    ],
)
def test_a_route_is_verified_on_cuda(source, to, net, sources, tmp_path):
    assert_converts(*sources(net, source), to, net, tmp_path, "--device", "cuda")
