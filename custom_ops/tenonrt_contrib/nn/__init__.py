"""Fused neural network layers: activations, normalizations, embeddings, convolutions and matmuls."""
