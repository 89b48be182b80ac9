"""The Python API: `LLM`, its parameters and its results."""
