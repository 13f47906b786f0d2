"""Fusion of kernels that are already scheduled, so that the tensor between them stays in cache."""
