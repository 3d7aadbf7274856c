import gc
import os
from collections import Counter
from importlib.util import find_spec

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import pytest
from hypothesis import HealthCheck, settings

from tests.gpu import cuda
from tests.support.exporter_registry import build_once

pytest_plugins = ["tests.support.fixtures"]

LEFT_OUT = pytest.StashKey[Counter]()

for profile, examples in (("quick", 200), ("full", 3000)):
    settings.register_profile(
        profile,
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="whole suites, and real models")
    parser.addoption("--installs", action="store_true", help="also install each extra alone")
    parser.addoption("--gpu", action="store_true", help="also the cases that need a CUDA device")


def pytest_configure(config):
    settings.load_profile("full" if config.getoption("--full") else "quick")
    config.stash[LEFT_OUT] = Counter()
    if config.getoption("--gpu"):
        # Each would take most of the GPU's memory, in this process and in every child.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


def with_two_cpus(tf):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session):
    """Two CPU devices, to test placement. That is set as a framework loads, before it computes."""
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"
    if find_spec("tensorflow"):
        import wrapt  # TensorFlow depends on it.

        wrapt.register_post_import_hook(with_two_cpus, "tensorflow")
        wrapt.register_post_import_hook(build_once, "torch.onnx._internal.exporter._registration")
    if session.config.getoption("--gpu") and cuda.absent().keys() == cuda.PACKAGES.keys():
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in cuda.absent().items())
        raise pytest.UsageError(f"no framework can use CUDA here, so nothing was tested{reasons}")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        for name in ("full", "installs"):
            if item.get_closest_marker(name) and not config.getoption(f"--{name}"):
                return False
        if (marker := item.get_closest_marker("gpu")) is None:
            return True
        if not config.getoption("--gpu"):
            return False
        config.stash[LEFT_OUT].update(lacks := cuda.lacking(marker, cuda.absent()))
        return not lacks

    wanted = {item: is_wanted(item) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not wanted[item]])
    items[:] = filter(wanted.get, items)


def pytest_collection_finish():
    """The frameworks are millions of lasting objects, which each collection would walk."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--gpu") and cuda.absent().keys() != cuda.PACKAGES.keys():
        terminalreporter.section("CUDA")
        for name in cuda.PACKAGES:
            reason = cuda.absent().get(name)
            terminalreporter.line(f"{name}: left out: {reason}" if reason else f"{name}: has CUDA")
        for need, count in config.stash[LEFT_OUT].items():
            terminalreporter.line(f"not run, for want of {need}: {count} cases")


@pytest.fixture(scope="session")
def sample_size(request):
    """Choose between the size of a seeded sample and of the whole suite."""
    return lambda quick, full: full if request.config.getoption("--full") else quick
