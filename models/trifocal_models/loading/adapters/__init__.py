"""Reads LoRA adapters as PEFT saves them, to merge one or to keep several apart. `config.py` needs no torch."""
