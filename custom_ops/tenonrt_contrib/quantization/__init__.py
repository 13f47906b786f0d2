"""The operators on quantized tensors."""
