import gc
import os
import runpy
from collections import Counter
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The cores are taken by the test processes, and idle thread pools spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

from tests.gpu import cuda
from tests.support import releases
from tests.support.fork_server import forked_workers
from tests.support.refusals import Lists
from tests.support.torch_exporter import speed_up_the_exporter

pytest_plugins = ["tests.support.fixtures"]

LEFT_OUT = pytest.StashKey[Counter]()
STARTUP = Path(__file__).parent / "support" / "startup"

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
    parser.addoption("--gpu", action="store_true", help="only the cases that need a CUDA device")
    parser.addoption("--twins", action="store_true", help="only those cases' twins on the CPU")
    parser.addoption("--rewrite-lists", type=Path, help="used by scripts/refusal_lists.py")


def pytest_configure(config):
    settings.load_profile("full" if config.getoption("--full") else "quick")
    config.stash[LEFT_OUT] = Counter()
    runpy.run_path(str(STARTUP / "sitecustomize.py"))
    paths = [str(STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    if config.getoption("--rewrite-lists") and not config.getoption("--full"):
        raise pytest.UsageError("a list is of the whole suite, so --rewrite-lists needs --full")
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
        speed_up_the_exporter()
    if session.config.getoption("--gpu") and cuda.absent().keys() == cuda.PACKAGES.keys():
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in cuda.absent().items())
        raise pytest.UsageError(f"no framework can use CUDA here, so nothing was tested{reasons}")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        mark = item.get_closest_marker
        if config.getoption("--gpu"):
            return has_what_it_needs(mark("gpu"), cuda.absent())
        if config.getoption("--twins"):
            return has_what_it_needs(mark("twin"), {})
        unasked = [name for name in ("full", "installs") if not config.getoption(f"--{name}")]
        return not any(map(mark, ["gpu", "repeated", *unasked]))

    def is_new_enough(item):
        config.stash[LEFT_OUT].update(lacks := releases.lacking(item.iter_markers("since")))
        return not lacks

    def has_what_it_needs(marker, without_cuda):
        if marker is None:
            return False
        config.stash[LEFT_OUT].update(lacks := cuda.lacking(marker, without_cuda))
        return not lacks

    wanted = {item: is_wanted(item) and is_new_enough(item) for item in items}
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


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Under xdist only the workers collect, and each finds the same."""
    node.config.stash[LEFT_OUT] |= Counter(getattr(node, "workeroutput", {}).get("left out", {}))


def pytest_sessionfinish(session, exitstatus):
    getattr(session.config, "workeroutput", {})["left out"] = dict(session.config.stash[LEFT_OUT])
    # A part of the GPU suite may have nothing for the frameworks that are here, and says so.
    is_part = any(map(session.config.getoption, ("--gpu", "--twins")))
    if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and is_part:
        session.exitstatus = pytest.ExitCode.OK


@pytest.fixture(scope="session")
def sample_size(request):
    """Choose between the size of a seeded sample and of the whole suite."""
    return lambda quick, full: full if request.config.getoption("--full") else quick


@pytest.fixture(scope="session")
def refusals(pytestconfig):
    return Lists(pytestconfig.getoption("--full"), pytestconfig.getoption("--rewrite-lists"))


@pytest.fixture(scope="session", autouse=True)
def workers(pytestconfig):
    is_cold = any(map(pytestconfig.getoption, ("--full", "--gpu", "--twins")))
    with nullcontext() if is_cold else forked_workers():
        yield
