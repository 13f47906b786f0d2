"""Operator definitions: their signatures, the namespaces that they run on, and checks on their outputs."""
