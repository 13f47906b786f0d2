"""Attention operators and rotary position embeddings."""
