"""Convert a model, and write the result only if it matches its source. See `pipeline.py`."""
