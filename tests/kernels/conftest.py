import sys

# Triton is installed only on Linux.
collect_ignore = [] if sys.platform == "linux" else ["test_gpu_attention.py", "test_late_compiles.py"]
