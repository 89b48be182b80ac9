"""The vision tower that every family shares."""
