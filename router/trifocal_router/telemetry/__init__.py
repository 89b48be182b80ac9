"""What an operator sees of the router: spans, metrics and a log line for each request. Never a prompt or an image."""
