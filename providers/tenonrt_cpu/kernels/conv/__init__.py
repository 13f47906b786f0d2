"""Convolution kernels other than the implicit GEMM: Winograd's algorithm, and depthwise stencils."""
