"""What the installed releases have, for the tests that `make test-oldest` runs too."""

from functools import cache

import pytest
from packaging.version import Version

from dltypes.system import packages


@cache
def at_least(module, version):
    found = packages.version(module)
    return found is None or Version(found).release >= Version(version).release


def since(module, version, feature):
    """Marks a test of a feature, or with an oracle, that older releases of the module lack."""
    return pytest.mark.since(module, version, feature)


def lacking(markers):
    needs = (marker.args for marker in markers)
    return [
        f"{name} {version} ({what})" for name, version, what in needs if not at_least(name, version)
    ]


def tensor_proto(array, name=None):
    """`numpy_helper.from_array` takes the types of ml_dtypes only from onnx 1.19."""
    import numpy as np
    import onnx_ir as ir

    return ir.serde.serialize_tensor(ir.tensor(np.asarray(array), name=name))


def array_of(proto):
    import onnx_ir as ir

    return ir.serde.deserialize_tensor(proto).numpy()
