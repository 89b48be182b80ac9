"""Plans each step and commits its results. Nothing here computes on a tensor or decides by a clock."""
