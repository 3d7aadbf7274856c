"""Serialized `jax.export` modules."""
