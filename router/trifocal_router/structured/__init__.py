"""Turns response formats and tools into grammars, and reads tool calls."""
