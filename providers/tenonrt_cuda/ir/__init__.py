"""Analyses and extensions of the loop IR that the passes, kernel selection and code generation share."""
