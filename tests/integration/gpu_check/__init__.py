"""Checks of the CUDA provider that need a real GPU. `make gpu-check` runs them."""
