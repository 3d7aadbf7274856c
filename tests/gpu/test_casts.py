"""Casting and quantizing in a device's own kernels, bit for bit."""

import numpy as np
import pytest

from dltypes import quantize, spec
from tests.exchange.casting import check_pairs
from tests.exchange.quantized import KERNEL_CASES, check_kernels
from tests.gpu.cuda import with_twins
from tests.support.tensors import device_of, make

WITH_KERNELS = with_twins([("torch",), ("jax",), ("tensorflow",)])


@pytest.mark.parametrize(("framework", "device"), WITH_KERNELS)
def test_casts_give_the_bits_of_exact_arithmetic(framework, device):
    """JAX compiles for each pair of dtypes, so it gets a sample of them."""
    check_pairs(framework, device, lambda some, every: some if framework == "jax" else every)


@pytest.mark.parametrize(("framework", "device"), WITH_KERNELS)
@pytest.mark.parametrize(("definition", "dtype", "axis"), KERNEL_CASES)
def test_quantizing_gives_the_same_bits_as_in_numpy(definition, dtype, axis, framework, device):
    check_kernels(definition, dtype, axis, framework, device)
    x = make(framework, np.ones((2, 3), np.float32), device)
    assert device_of(quantize(x, spec("int32", scale=1))) == device
