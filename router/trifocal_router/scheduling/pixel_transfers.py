"""Decides when an image's pixels go to the shard, and by which way."""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from trifocal_models.processor import PreparedImage
from trifocal_proto import generate_pb2 as pb

BYTES_AHEAD = 64 << 20  # while the shard may hold so many, it gets only the pixels that it asks for
INLINE_BYTES = 1 << 20  # the most inside one Prefill, which the event loop copies


class Upload(NamedTuple):
    id: int
    pixels: np.ndarray


@dataclass(eq=False)
class _Transfer:
    """An image on its way to the shard, or there for prompts that are not done."""

    image: PreparedImage
    request_ids: set[int] = field(default_factory=set)
    upload_id: int = 0  # 0 if the pixels go inside the Prefill


class PixelTransfers:
    """Sends one shard the pixels of new requests unasked, unless it has seen them lately, and any that it asks for.

    A few go inside a Prefill. The others are uploaded beside the calls, and a Prefill names an upload only once every
    rank has all of it. So no step waits for pixels, and all ranks get them in the same step.
    """

    def __init__(self, cache_tokens: int) -> None:
        # The tokens of each image that has been sent. Beyond the KV cache's size, the shard has probably lost it.
        self._seen: LRUCache[bytes, int] = LRUCache(cache_tokens, getsizeof=lambda tokens: tokens)
        self._offered: dict[int, deque[PreparedImage]] = {}  # by request id, oldest first: those that wait for room
        self._transfers: dict[bytes, _Transfer] = {}  # by digest
        self._transfer_bytes = 0
        self._transfers_of: dict[int, set[_Transfer]] = {}  # by request id
        self._uploading: dict[int, _Transfer] = {}  # by upload id
        self._ready: list[_Transfer] = []  # for the next Prefill in which one of their requests is running
        self._upload_ids = count(1)
        self._new_uploads: list[Upload] = []
        self._unused_upload_ids: list[int] = []

    # Requests.

    def offer(self, request_id: int, images: Iterable[PreparedImage]) -> None:
        """Send a new request's images as soon as there is room for them."""
        if unsent := deque(images):
            self._offered[request_id] = unsent
            self._send_offered()

    def demand(self, request_id: int, image: PreparedImage) -> None:
        """Send an image that the shard has asked for, and that no call in flight brings."""
        transfer = self._transfers.get(image.digest)
        if transfer is None:
            transfer = self._add(image)
        elif transfer not in self._ready and transfer.upload_id not in self._uploading:
            self._start(transfer)  # the shard has had it, and let it go
        self._join(request_id, transfer)

    def release(self, request_id: int) -> None:
        """Note that a request needs no more pixels: its prompt is done, or it has been preempted or has ended."""
        self._offered.pop(request_id, None)
        for transfer in self._transfers_of.pop(request_id, ()):
            transfer.request_ids.remove(request_id)
            self._remove_if_unused(transfer)
        self._send_offered()

    # Uploads.

    @property
    def is_uploading(self) -> bool:
        return bool(self._uploading)

    def awaiting_uploads(self) -> set[int]:
        """Return the ids of the requests for which an upload is under way."""
        return {request_id for transfer in self._uploading.values() for request_id in transfer.request_ids}

    def take_new_uploads(self) -> list[Upload]:
        uploads, self._new_uploads = self._new_uploads, []
        return uploads

    def end_upload(self, upload_id: int) -> None:
        transfer = self._uploading.pop(upload_id)
        self._ready.append(transfer)
        self._remove_if_unused(transfer)
        self._send_offered()

    def take_unused_upload_ids(self) -> list[int]:
        """Return the uploads that no Prefill will name, for the shard to drop."""
        upload_ids, self._unused_upload_ids = self._unused_upload_ids, []
        return upload_ids

    # Prefills.

    def ready_for(self, running: Collection[int]) -> list[bytes]:
        """Return the digests of the images that a Prefill would bring for the requests with these ids."""
        return [each.image.digest for each in self._ready if any(key in running for key in each.request_ids)]

    def add_to(self, prefill: pb.PrefillCall, running: Collection[int]) -> set[bytes]:
        """Put in a Prefill the images that are ready for these requests, and return their digests."""
        digests = self.ready_for(running)
        for digest in digests:
            transfer = self._transfers[digest]
            self._ready.remove(transfer)
            self._seen[digest] = min(len(transfer.image.token_ids), int(self._seen.maxsize))
            if transfer.upload_id:
                prefill.pixels.add(digest=digest, upload_id=transfer.upload_id)
            else:
                prefill.pixels.add(digest=digest, data=transfer.image.pixels.tobytes())
        return set(digests)

    def _send_offered(self) -> None:
        while self._offered and self._transfer_bytes < BYTES_AHEAD:
            request_id, images = next(iter(self._offered.items()))
            image = images.popleft()
            if not images:
                del self._offered[request_id]
            if transfer := self._transfers.get(image.digest):
                self._join(request_id, transfer)
            elif self._seen.get(image.digest) is None:  # unlike `in`, this counts as a use
                self._join(request_id, self._add(image))

    def _add(self, image: PreparedImage) -> _Transfer:
        transfer = _Transfer(image)
        self._transfers[image.digest] = transfer
        self._transfer_bytes += image.pixels.nbytes
        self._start(transfer)
        return transfer

    def _start(self, transfer: _Transfer) -> None:
        inline_bytes = sum(each.image.pixels.nbytes for each in self._ready if not each.upload_id)
        if inline_bytes + transfer.image.pixels.nbytes <= INLINE_BYTES:
            transfer.upload_id = 0
            self._ready.append(transfer)
        else:
            transfer.upload_id = next(self._upload_ids)
            self._uploading[transfer.upload_id] = transfer
            self._new_uploads.append(Upload(transfer.upload_id, transfer.image.pixels))

    def _join(self, request_id: int, transfer: _Transfer) -> None:
        transfer.request_ids.add(request_id)
        self._transfers_of.setdefault(request_id, set()).add(transfer)

    def _remove_if_unused(self, transfer: _Transfer) -> None:
        """An upload runs to its end, and takes its room until then."""
        if transfer.request_ids or transfer.upload_id in self._uploading:
            return
        del self._transfers[transfer.image.digest]
        self._transfer_bytes -= transfer.image.pixels.nbytes
        if transfer in self._ready:
            self._ready.remove(transfer)
            if transfer.upload_id:
                self._unused_upload_ids.append(transfer.upload_id)
