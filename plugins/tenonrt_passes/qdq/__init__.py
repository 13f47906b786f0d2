"""Passes for models in QDQ form, where float operators lie between DequantizeLinear and QuantizeLinear."""
