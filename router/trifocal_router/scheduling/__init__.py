"""Decides which calls the shard gets next. Nothing here does I/O."""
