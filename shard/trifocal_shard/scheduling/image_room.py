"""Bounds the images that a shard holds on its device: those in the tower, and embeddings ahead of their tokens."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from trifocal_shard.cache.encoder_cache import EncoderJob, NeededImage
from trifocal_shard.state.group import ImageSpan
from trifocal_shard.state.row import Row

LEAST_ROOM_TOKENS = 4096


def token_count(span: ImageSpan) -> int:
    return len(span.token_indexes)


def first_token(span: ImageSpan) -> int:
    return int(span.token_indexes[0])


class _Claim(NamedTuple):
    row: Row
    first_token: int


class _Tally:
    """Counts the tokens of some images, each once."""

    def __init__(self, spans: Iterable[ImageSpan] = ()) -> None:
        self._digests: set[bytes] = set()
        self._total = 0
        self._largest = 0
        for span in spans:
            self.add(span)

    def add(self, span: ImageSpan) -> None:
        if span.digest not in self._digests:
            self._digests.add(span.digest)
            self._total += token_count(span)
            self._largest = max(self._largest, token_count(span))

    def beside_largest_with(self, span: ImageSpan) -> int:
        """Return how many tokens all but the largest image would have, if this one were among them."""
        more = 0 if span.digest in self._digests else token_count(span)
        return self._total + more - max(self._largest, more)


@dataclass
class _Reservation:
    """A row waits only for the claims and jobs that were there before it. Later ones must leave room for its image."""

    claim: _Claim
    older_claims: set[_Claim]
    older_jobs: set[EncoderJob]


class ImageRoom:
    """Decides which images may be on the device: one of any size, and others of at most `tokens` tokens in all.

    The profile run measures this bound. An image counts while a row has a claim on it, or a job is encoding it. Each
    row claims its images in their order, and a claim ends with the image's last token. So whatever is held can be
    used up without more room, which rules out a deadlock. Reservations rule out starvation.
    """

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self._claims: dict[_Claim, ImageSpan] = {}
        self._jobs: list[EncoderJob] = []
        self._waiting: dict[_Claim, ImageSpan] = {}  # at most two, of which the first has the reservation
        self._reservation: _Reservation | None = None
        self._held = _Tally()
        self._held_since_reservation = _Tally()  # with the reserved image

    def release(self, rows: list[Row], needed: dict[bytes, NeededImage]) -> None:
        """Between steps, give back all that these prefilling rows no longer need."""
        prefilling = set(rows)

        def is_ahead(claim: _Claim, span: ImageSpan) -> bool:
            return claim.row in prefilling and span.token_indexes[-1] >= claim.row.computed

        self._claims = {claim: span for claim, span in self._claims.items() if is_ahead(claim, span)}
        self._waiting = {
            claim: span
            for claim, span in self._waiting.items()
            if is_ahead(claim, span) and is_at_hand(needed[span.digest])
        }
        for job in self._jobs:
            if not any(image.job is job for image in job.images):
                # A reservation may still name the job, and must not keep its tensors alive.
                job.images = []
                job.progress = None
        self._jobs = [job for job in self._jobs if job.images]

        in_tower = [_span_in_tower(image) for job in self._jobs for image in job.images]
        self._held = _Tally([*self._claims.values(), *in_tower])
        self._reserve_for_first_waiting()

    def claimed_digests(self) -> set[bytes]:
        return {span.digest for span in self._claims.values()}

    def has_claim(self, row: Row, span: ImageSpan) -> bool:
        return _Claim(row, first_token(span)) in self._claims

    def claim(self, row: Row, span: ImageSpan) -> bool:
        """Take room for the row's next image that has none, and return whether there was any."""
        claim = _Claim(row, first_token(span))
        if self._held.beside_largest_with(span) > self.tokens:
            return False
        if self._reservation and self._held_since_reservation.beside_largest_with(span) > self.tokens:
            return False
        self._claims[claim] = span
        self._held.add(span)
        self._held_since_reservation.add(span)
        if self._waiting.pop(claim, None):
            self._reserve_for_first_waiting()
        return True

    def add_job(self, job: EncoderJob) -> None:
        self._jobs.append(job)

    def paused_jobs(self) -> set[EncoderJob]:
        return {job for job in self._jobs if not job.is_end_planned}

    def paused_since_reservation(self) -> set[EncoderJob]:
        return self.paused_jobs() - self._reservation.older_jobs if self._reservation else set()

    def wait(self, row: Row, span: ImageSpan, is_first_in_order: bool) -> None:
        """Note a row that can do nothing until this image is let in.

        It gets the reservation if nobody has it. The first in the order may also queue for the next one.
        """
        places = 2 if is_first_in_order else 1
        if len(self._waiting) < places:
            self._waiting[_Claim(row, first_token(span))] = span
            self._reserve_for_first_waiting()

    def is_reserved_for(self, row: Row) -> bool:
        return self._reservation is not None and self._reservation.claim.row is row

    def is_waited_for(self, row: Row) -> bool:
        """Return whether the reservation is the row's, or may last until the row has been worked on."""
        reservation = self._reservation
        if reservation is None:
            return False
        in_tower = {image.span.digest for job in reservation.older_jobs for image in job.images}
        return self.is_reserved_for(row) or any(
            span.digest in in_tower or _Claim(row, first_token(span)) in reservation.older_claims
            for span in row.images_ahead()
        )

    def _reserve_for_first_waiting(self) -> None:
        if not self._waiting:
            self._reservation = None
            return
        claim, span = next(iter(self._waiting.items()))
        if self._reservation is None or self._reservation.claim != claim:
            self._reservation = _Reservation(claim, set(self._claims), set(self._jobs))
        newer = [each for key, each in self._claims.items() if key not in self._reservation.older_claims]
        self._held_since_reservation = _Tally([span, *newer])


def _span_in_tower(image: NeededImage) -> ImageSpan:
    """An abandoned image stays in a job that it shares. A row that needs it after all has it encoded once more."""
    return image.span if image.job else replace(image.span, digest=b"abandoned " + image.span.digest)


def is_at_hand(image: NeededImage) -> bool:
    """Return whether the shard can go on with an image without hearing from the router."""
    return image.pixels is not None or image.embeddings is not None
