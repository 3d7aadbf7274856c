"""Every route on three kinds of net, from the command line."""

import pytest

from tests.converting.routes import ROUTES, assert_converts, written_once
from tests.support import nets

# Between them these have each framework at one end.
QUICK = {("onnx", "torch", "recurrent"), ("jax", "tensorflow", "transformer")}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return written_once(nets.write, tmp_path_factory.mktemp("sources"))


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
