"""The gRPC contract between router and shard."""

# A vocabulary, or the scores of a long prompt, can exceed gRPC's default limit of 4 MB.
CHANNEL_OPTIONS = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]

# Over TCP, so that either side notices within seconds that the other's host is gone.
KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.keepalive_permit_without_calls", 1),  # the connection for uploads may be idle for long
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
]

TOKEN_VARIABLE = "TRIFOCAL_SHARD_TOKEN"


def token_metadata(token: str) -> list[tuple[str, bytes]]:
    return [("token-bin", token.encode(errors="surrogateescape"))]
