"""Analyses of the IRs: GEMM and attention matching, kernel cache keys, and memory planning."""
