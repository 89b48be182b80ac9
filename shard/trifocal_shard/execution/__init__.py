"""Runs a planned step on the device."""
