"""The process that owns a device: batches, caches, sampling and the gRPC service."""
