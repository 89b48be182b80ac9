"""How a process sends its spans and writes its log. Router and shards do both alike."""
