"""Weights in blocks of 4 or 8 bits, with the settings of each node chosen by measurement."""
