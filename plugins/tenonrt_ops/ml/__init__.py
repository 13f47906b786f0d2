"""The operators of `ai.onnx.ml`."""

DOMAIN = "ai.onnx.ml"
