"""optimum opens this file before it uses CUDA."""
