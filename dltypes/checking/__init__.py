"""Check a model by itself, against a contract or an older model, and for a runtime."""
