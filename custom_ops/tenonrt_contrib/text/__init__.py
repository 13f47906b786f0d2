"""The tokenizer and the hash that text pipelines use."""
