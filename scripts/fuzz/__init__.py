"""Feed damaged files to every parser: `python -m scripts.fuzz --help`."""
