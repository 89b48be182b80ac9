"""Turns a chat into the text of a prompt, with the checkpoint's template."""
