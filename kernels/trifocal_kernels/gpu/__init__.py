"""Kernels for NVIDIA GPUs, in Triton. Plain matrix products stay with cuBLAS, and a tower's attention with torch."""
