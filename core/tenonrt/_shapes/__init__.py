"""Symbolic dims, the guards on them, and the static types of values."""
