"""Elementwise, reduction, linear algebra and random operators."""
