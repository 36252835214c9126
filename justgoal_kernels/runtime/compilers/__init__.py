"""Triton, NVRTC and nvcc, and the cache of their binaries."""
