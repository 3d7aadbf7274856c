"""Symbolic dims and constraints, and the solver that decides them."""
