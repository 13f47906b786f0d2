"""Differential testing against onnxruntime, on mutants of the operator samples."""
