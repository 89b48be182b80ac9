"""The HTTP routes: two dialects of one request type."""
