"""The gRPC service, and the model thread behind it."""
