"""Each operation of a forward pass as a torch reference, a CPU kernel and a Triton kernel.

`reference.py` is the interface. Nothing here knows a model's architecture.
"""
