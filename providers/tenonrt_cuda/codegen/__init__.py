"""CUDA C code generation for the loop IR. The generated source includes no headers, so NVRTC alone compiles it."""
