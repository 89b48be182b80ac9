"""Measurements of speed, memory and accuracy. Compare timings only within one run."""
