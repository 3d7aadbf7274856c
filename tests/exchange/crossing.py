"""The route that GPU tensors take between frameworks, on either device."""

import itertools

from dltypes import convert
from dltypes.core.device import CPU
from dltypes.exchange import dense
from dltypes.exchange.request import read_request
from dltypes.protocols import registry
from tests.support import matrix
from tests.support.tensors import FRAMEWORKS, assert_same_bits, device_of, pointer

PAIRS = list(itertools.permutations(FRAMEWORKS[1:], 2))


def carried(source, target):
    shared = registry.adapter(source).exchange().DLPACK & registry.adapter(target).exchange().DLPACK
    return sorted(dtype.name for dtype in shared)


def send(source, target, device, x, dtype=None, copy=None):
    """`convert` takes this route only on a GPU."""
    if device != "cpu":
        return convert(x, target, dtype=dtype, copy=copy)
    giver, taker = registry.adapter(source).exchange(), registry.adapter(target).exchange()
    request = read_request(target, dtype, None, None, copy, "checked", False, None)
    return dense.by_dlpack(x, giver, giver.describe(x)[1], CPU, taker, CPU, request)


def check_within(framework, name, device):
    for label, x, expected in matrix.layouts(framework, name, device):
        note = f"{name}, {label}"
        assert convert(x) is convert(x, framework, copy=False, device=device) is x, note
        copied = convert(x, copy=True)
        assert_same_bits(copied, expected, note)
        assert device_of(copied) == device, note
        if name != "string" and expected.ndim and expected.size:
            assert pointer(copied) != pointer(x), note
