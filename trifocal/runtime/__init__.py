"""Starts the shard processes, and replaces them when they fail."""
