"""Uses of each TensorFlow op that converts, with the attributes that change its result."""

from tests.sweeps.tensorflow_cases import (  # noqa: F401
    elementwise,
    images,
    keras_layers,
    layers,
    others,
    reductions,
    tensors,
)
from tests.sweeps.tensorflow_cases.table import CASES

__all__ = ["CASES"]
