"""Kernel selection: maps each loop IR kernel to a specialized generator or a library call, without importing CUDA."""
