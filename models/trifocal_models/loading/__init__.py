"""Finds checkpoints and reads their weights."""
