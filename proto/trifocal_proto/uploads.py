"""The messages of the `Upload` call."""

from collections.abc import Iterator

from trifocal_proto import generate_pb2 as pb

UPLOAD_METHOD = f"/{pb.DESCRIPTOR.services_by_name['Shard'].full_name}/Upload"
PIECE_BYTES = 512 << 10  # gRPC holds the GIL while it copies a message, on either side

_DATA_TAG = bytes([pb.UploadPiece.DATA_FIELD_NUMBER << 3 | 2])  # 2 is the wire type of `bytes`


def serialized_pieces(upload_id: int, data: memoryview) -> Iterator[bytes]:
    """Yield the `UploadPiece`s of some bytes as they go on the wire. This copies them once; protobuf would 4 times."""
    header = pb.UploadPiece(upload_id=upload_id, total_bytes=len(data)).SerializeToString()
    for start in range(0, len(data), PIECE_BYTES):
        piece = data[start : start + PIECE_BYTES]
        yield b"".join([header, _DATA_TAG, _varint(len(piece)), piece])


def _varint(number: int) -> bytes:
    """Return a number as protobuf writes it: seven bits a byte, lowest first, with the top bit set if more follow."""
    groups = []
    while number >= 0x80:
        groups.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*groups, number])
