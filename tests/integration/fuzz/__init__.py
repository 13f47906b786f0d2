"""A seeded fuzzer for the parsers, and for mutated models and feeds. docs/limits.md says how to run it."""
