"""Trifocal: an inference server for vision-language models."""
