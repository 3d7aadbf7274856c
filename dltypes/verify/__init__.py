"""Run a source model and its conversion on the same inputs, and compare what they return."""
