"""A benchmark of models that this project neither wrote nor tuned to: `make bench-corpus`."""
