"""Compare two models: first their outputs, and then their layers."""
