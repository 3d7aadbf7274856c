"""The JAX functions that the sweep translates. Importing a module adds its cases."""

from tests.sweeps.jax_cases import elementwise, layers, modules, tensors  # noqa: F401
from tests.sweeps.jax_cases.table import CASES

__all__ = ["CASES"]
