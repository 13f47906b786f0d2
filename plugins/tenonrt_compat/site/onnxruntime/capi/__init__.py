"""The module paths through which packages import onnxruntime's extension module."""
