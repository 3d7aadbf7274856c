"""Placement. JAX and TensorFlow have two CPU devices here."""

import itertools
import subprocess
import sys

import jax
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import torch
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from dltypes import DLTypesError, cast_report, convert
from tests.support.tensors import FRAMEWORKS, make, pointer, read

ONES = np.ones(64, np.float32)


def number(x):
    return x.device.id if isinstance(x, jax.Array) else int(x.backing_device[-1])


@pytest.mark.parametrize("target", ["jax", "tensorflow"])
@pytest.mark.parametrize("source", FRAMEWORKS)
def test_a_device_may_be_named_in_any_frameworks_way(source, target):
    names = ["cpu:1", "/CPU:1", "/device:CPU:1", tf.DeviceSpec(device_type="CPU", device_index=1)]
    for device in (*names, jax.devices("cpu")[1], tf.config.list_logical_devices("CPU")[1]):
        assert number(convert(make(source, ONES), target, device=device)) == 1
    for device in ("cpu", torch.device("cpu"), onnxruntime.OrtDevice.make("cpu", 0)):
        assert number(convert(make(source, ONES), target, device=device)) == 0


@pytest.mark.parametrize(
    ("source", "target"), list(itertools.product(["jax", "tensorflow"], repeat=2))
)
def test_a_tensor_stays_on_its_device(source, target):
    x = convert(ONES, source, device="cpu:1")
    for dtype in (None, "float16", "int4", "float8_e5m2", "uint16"):
        assert number(convert(x, target, dtype=dtype, copy=True)) == 1, dtype
    assert number(convert(make(target, ONES), like=x)) == 1
    assert convert(x, device="cpu") is x and convert(x, "torch").tolist() == ONES.tolist()
    assert pointer(convert(x, device="cpu:0", copy=True)) != pointer(x)
    with pytest.raises(DLTypesError, match="it moves to cpu:0"):
        convert(x, device="cpu:0", copy=False)


def test_an_array_is_committed_to_a_jax_device_only_when_asked():
    assert not convert(ONES, "jax").committed and convert(ONES, "jax", device="cpu").committed
    with jax.transfer_guard("disallow"):
        assert not convert(ONES, "jax").committed and number(convert(ONES, "jax", device="cpu:1"))


@pytest.mark.parametrize("device", ["cuda:99", "tpu:99", "mps:99", "cpu:2"])
@pytest.mark.parametrize("target", FRAMEWORKS)
def test_an_absent_device_is_an_error(target, device):
    for source in ("numpy", target):
        with pytest.raises(DLTypesError, match=device):
            convert(make(source, ONES), target, device=device)


def test_a_meta_tensor_is_cast_with_no_values():
    result = convert(convert(torch.ones(2), device="meta"), dtype="float16")
    assert (result.device.type, result.dtype) == ("meta", torch.float16)
    assert convert(ONES, like=result).device.type == "meta"


def test_a_cast_that_only_the_host_can_do_comes_before_the_move():
    narrow = convert(torch.ones(2), dtype="int4")
    for x, dtype in ((narrow, torch.float32), (torch.ones(2), torch.int4)):
        result = convert(x, dtype=dtype, device="meta")
        assert (result.device.type, result.dtype) == ("meta", dtype)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_jax_array_is_gathered_only_when_asked(axis_type):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    array = np.float32([[1, 2], [3, 7e4]])
    x = jax.device_put(array, NamedSharding(mesh, PartitionSpec(None, "x")))
    for dtype in ("bfloat16", "float16", "int4"):
        assert convert(x, dtype=dtype, casting="saturate").sharding.is_equivalent_to(x.sharding, 2)
    assert convert(x) is x and cast_report(x, "float16").first_index == (1, 1)
    with pytest.raises(DLTypesError, match=r"^70000 at \[1, 1\]"):
        convert(x, dtype="float16")
    for target in FRAMEWORKS:
        assert read(convert(x, target, device="cpu")).tolist() == array.tolist()
        if target != "jax":
            with pytest.raises(DLTypesError, match="sharded.*`device=`"):
                convert(x, target)
    assert number(convert(x, device="cpu:1")) == 1


RANK = """
import sys, dltypes, torch, torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
x = distribute_tensor(torch.arange(5.0), init_device_mesh("cpu", (2,)), [Shard(0)])
half = dltypes.convert(x, dtype="float16")
print(half.dtype, half.placements == x.placements, half.to_local().tolist())
print(dltypes.convert(half, "numpy", device="cpu").tolist())
try:
    dltypes.convert(x, "numpy")
except dltypes.DLTypesError as error:
    print(error.message)
dist.destroy_process_group()
"""


def test_a_dtensor_is_gathered_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    commands = [[sys.executable, "-c", RANK, str(tmp_path / "store"), rank] for rank in "01"]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        printed = [rank.communicate(timeout=180)[0].splitlines()[-3:] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    rest = ["[0.0, 1.0, 2.0, 3.0, 4.0]", "the tensor is sharded over several devices"]
    assert printed == [
        [f"torch.float16 True {shard}", *rest] for shard in ([0.0, 1.0, 2.0], [3.0, 4.0])
    ]
