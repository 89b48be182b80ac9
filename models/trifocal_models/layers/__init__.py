"""The language model that every family shares."""
