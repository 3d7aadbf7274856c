"""ONNX's node tests, converted for a GPU. What is right on the CPU must be right there too."""

from contextlib import nullcontext

import pytest

from dltypes import convert_model
from dltypes.errors import root_cause
from tests.gpu.cuda import on_cuda
from tests.support.tensors import device_of, jax


def fault(case, framework, device):
    from tests.lowering.node_results import is_right, native

    try:
        with jax.enable_x64() if framework == "jax" else nullcontext():
            result = convert_model(case.model, to=framework, device=device, verify=False)
            is_traced = all(finding.code != "eager-only" for finding in result.report.findings)
            model = jax.jit(result.model) if framework == "jax" and is_traced else result.model
            results = model(*native(case.data_sets[0][0], framework, device))
            if any(device_of(x) != device for x in results):
                return "a result is on another device"
            return None if is_right(case, results) else "wrong values"
    except Exception as error:
        return f"{type(error).__name__}: {root_cause(error)[:300]}"


@pytest.mark.parametrize("shard", range(16))
@pytest.mark.parametrize("framework", [on_cuda(n, needs=["onnx_ir"]) for n in ("torch", "jax")])
def test_a_node_test_is_as_right_on_the_gpu_as_on_the_cpu(framework, shard):
    from tests.lowering.node_results import is_plain, without_strings

    cases = list(filter(is_plain, without_strings()))[shard::16]
    faults = [(case, found) for case in cases if (found := fault(case, framework, "cuda"))]
    own = [f"{case.name}: {found}" for case, found in faults if not fault(case, framework, "cpu")]
    assert not own, "\n".join(own)
    print(f"{len(cases) - len(faults)} of {len(cases)} are right")
    assert len(faults) < len(cases)
