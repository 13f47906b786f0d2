"""Model file formats: the plugin contract, the loader and the built-in ONNX format."""
