"""torch's exporter parses its library of ops anew for each export, and lists the composite ops
anew for each namespace. That is most of the time that a small model takes."""

import copy
from functools import cache
from unittest import mock


def build_once(registration):
    build = cache(registration.ONNXRegistry.from_torchlib)

    def copied(*args, **kwargs):  # An export adds its own translations.
        registry = copy.copy(build(*args, **kwargs))
        registry.functions = {op: list(each) for op, each in registry.functions.items()}
        return registry

    registration.ONNXRegistry.from_torchlib = staticmethod(copied)


def list_once(utils):
    collect = utils._collect_all_valid_cia_ops

    def collected():
        utils._materialize_cpp_cia_ops()
        with mock.patch.object(utils, "_materialize_cpp_cia_ops", lambda: None):
            return collect()

    utils._collect_all_valid_cia_ops = collected


def speed_up_the_exporter():
    import wrapt  # TensorFlow depends on it.

    wrapt.register_post_import_hook(build_once, "torch.onnx._internal.exporter._registration")
    wrapt.register_post_import_hook(list_once, "torch._export.utils")
