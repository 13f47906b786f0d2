"""What programs use of `onnxruntime.transformers`."""
