"""Kernels for CPUs: Numba loops around LLVM vector instructions."""
