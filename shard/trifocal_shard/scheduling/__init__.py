"""Decides what each step computes. Nothing here touches a tensor or reads a clock."""
