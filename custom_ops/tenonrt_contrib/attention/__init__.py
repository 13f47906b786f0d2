"""The attention operators, with their masks, rotary embeddings and KV caches."""
