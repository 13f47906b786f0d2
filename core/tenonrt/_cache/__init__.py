"""The plan cache on disk: its keys, its file format, and the serialization of plans. It imports no onnx."""
