"""Reads quantised checkpoints. `config.py` says which, and needs no torch. Each file format has a reader."""
