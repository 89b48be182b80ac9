"""How a process sends its spans, writes its log and keeps its memory level. Router and shards do these alike."""
