"""Passes that change a model's interface, precision, names or structure, and so run only on request."""
