"""torch's exporter parses its library of ops anew for each export, which is most of the time that
a small model takes. The tests build it once."""

import copy
from functools import cache


def build_once(registration):
    build = cache(registration.ONNXRegistry.from_torchlib)

    def copied(*args, **kwargs):  # An export adds its own translations.
        registry = copy.copy(build(*args, **kwargs))
        registry.functions = {op: list(each) for op, each in registry.functions.items()}
        return registry

    registration.ONNXRegistry.from_torchlib = staticmethod(copied)
