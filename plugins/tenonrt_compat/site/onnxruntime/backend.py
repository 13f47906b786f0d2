"""The `onnx.backend` interface."""

from tenonrt.backend import *
