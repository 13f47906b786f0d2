"""Builds the tensor IR by running each operator's function on arrays that record operations."""
