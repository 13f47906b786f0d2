"""Pairwise distances and sparse matrix multiplication."""
