"""Benchmarks tenonrt against onnxruntime and OpenVINO. Run it with `make bench`."""
