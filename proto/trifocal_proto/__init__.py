"""The gRPC contract between router and shard."""

# One photo exceeds gRPC's default limit of 4 MB many times over.
CHANNEL_OPTIONS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]
