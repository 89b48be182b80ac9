"""Each operation of a forward pass as a torch reference, a CPU kernel and a Triton kernel."""
