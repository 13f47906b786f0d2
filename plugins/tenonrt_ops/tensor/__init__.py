"""Operators that create, cast, reshape, index and rearrange tensors."""
