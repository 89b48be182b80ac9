"""What the shard keeps between steps: requests, their rows, the rows' slots, and batches."""
