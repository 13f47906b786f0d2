"""The implementation of onnxruntime's Python API. `tenonrt` exports its public names."""
