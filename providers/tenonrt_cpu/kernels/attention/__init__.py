"""Fused attention with an online softmax, so that the score matrix is never stored.

- `scheduler` matches the loops and operands of the kernel.
- `generator` is the generator, which divides the work and selects one of two paths at run time.
- `prefill` is the path for many queries, and `decode` the path for a few.
- `segments` splits the keys of a decode step among threads, and merges the results.
- `kv_cache_copy` fuses the copy of the KV cache into the decode path, whose `row_reader` performs it.
"""
