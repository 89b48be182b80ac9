"""The commands: `trifocal serve`, `batch`, `shard`, `router` and `bench`, and `text-generation-launcher`."""
