"""The decoder that every family shares, and the layers that it is made of."""
