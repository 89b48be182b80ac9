"""Exact speculation: guesses at a row's next tokens, from its request alone, and how many of them a step computes."""
