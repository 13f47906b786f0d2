"""Passes that make an exporter's invalid model valid. They guess the intended meaning, and so run only on request."""
