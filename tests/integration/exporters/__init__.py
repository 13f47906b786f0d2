"""Unedited exporter output must give the same results as the library that it was exported from."""
