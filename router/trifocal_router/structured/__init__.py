"""Structured output: turns response formats and tools into grammars, and parses tool calls."""
