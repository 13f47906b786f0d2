"""Builds execution plans: assigns nodes to providers, partitions the graph, compiles, and caches the result."""
