"""Compares each operator that both tenonrt and onnxruntime's CPU provider have, at two sizes."""
