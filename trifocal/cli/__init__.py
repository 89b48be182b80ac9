"""The commands: `trifocal serve`, `batch` and `bench`, and `text-generation-launcher`."""
