"""Shares the router's memory and threads between callers. `scheduling/` shares the shard."""
