"""Runs execution plans. It imports neither operators, graphs nor model formats, so a plan runs without onnx."""
