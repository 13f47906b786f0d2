"""Runs compiled programs: device memory, streams, transfers, kernel launches, and CUDA graphs with their guards."""
