"""Binds torch tensors to a session."""

from tenonrt.transformers.io_binding_helper import *
