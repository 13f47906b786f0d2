"""Bindings to NVIDIA's libraries (the driver, NVRTC, cuBLASLt and cuDNN), and the autotuner for their algorithms."""
