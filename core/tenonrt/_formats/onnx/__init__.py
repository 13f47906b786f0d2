"""The ONNX file format. It is built in, so that a core with no plugins can still report what a model needs."""
