"""What can be counted or timed of the GPU path without a GPU."""
