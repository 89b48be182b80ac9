"""Idefics3 and SmolVLM: an image is a grid of square tiles and a thumbnail."""
