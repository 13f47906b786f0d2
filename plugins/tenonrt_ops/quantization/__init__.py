"""Quantization, dequantization, and operators on quantized tensors."""
