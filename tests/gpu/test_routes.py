"""Each route with `--device`. `make test-gpu-to-jax` selects one target's by their ids."""

import pytest

from dltypes.system.worker import Worker
from tests.converting.routes import ROUTES, assert_converts, written_once
from tests.gpu.cuda import with_twins
from tests.support import nets

# The packages that write and read each source.
NEEDS = {
    "onnx": ("torch", "onnxscript"),
    "torch": ("torch", "onnxscript"),
    "jax": ("jax", "flax"),
    "tensorflow": ("tensorflow", "tf2onnx"),
}
CASES = [
    pytest.param(source, *case.values, marks=case.marks, id=f"{source}_to_{to}-{case.values[-1]}")
    for source, to in ROUTES
    for case in with_twins([(to,)], ("onnxruntime", *NEEDS[source]))
]


def write_without_a_gpu(*arguments):
    """Or the expected values would be TF32's, and Keras would write cuDNN's own ops."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("JAX_PLATFORMS", "cpu")
        with Worker("the source's framework") as worker:
            return worker.call(nets.write, *arguments)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return written_once(write_without_a_gpu, tmp_path_factory.mktemp("sources"))


@pytest.mark.parametrize("net", nets.NETS)
@pytest.mark.parametrize(("source", "to", "device"), CASES)
def test_a_route_is_verified_on_the_device(source, to, device, net, sources, tmp_path):
    assert_converts(*sources(net, source), to, net, tmp_path, "--device", device)
