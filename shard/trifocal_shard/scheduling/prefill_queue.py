"""Decides what prompt work one slice does."""

from collections.abc import Iterable

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.page_pool import PagePool
from trifocal_shard.execution.encoder import ImageStore
from trifocal_shard.rows import Chunk, ImageSpan, Row

_OLDEST_FIRST_EVERY = 4  # slices


def _images_ahead(row: Row) -> list[ImageSpan]:
    return [span for span in row.request.images if span.token_indexes[-1] >= row.computed]


class PromptQueue:
    """The rows that have tokens to compute before they can decode.

    The row with the least work left goes first, so that a short prompt does not wait behind a long one.
    In every fourth slice the oldest does, so that a long one is not starved.
    """

    def __init__(
        self, pool: PagePool, images: ImageStore, max_tokens: int, flops_per_token: int, flops_per_key: int
    ) -> None:
        self.rows: list[Row] = []
        self._pool, self._images = pool, images
        self._max_tokens, self._flops_per_token, self._flops_per_key = max_tokens, flops_per_token, flops_per_key
        self._slices = 0

    def plan(self, call: pb.PrefillCall, running_rows: int) -> tuple[list[Chunk], float]:
        """Run the vision tower's share of the slice. Returns the chunks for the decoder, and the flops of both."""
        for row in self.rows:
            skipped = self._pool.skip_cached(row)
            row.request.cached_tokens += skipped
        self.retain_images()
        for pixels in call.pixels:
            self._images.receive(pixels.digest, pixels.data)

        budget, tokens_left = self._images.budget, self._max_tokens
        # The router's figure rests on earlier steps. Should the batch have grown since, prompts still get a third.
        shared_flops = max(call.flops, running_rows * self._flops_per_token / 2)
        granted = budget.left = shared_flops if running_rows else call.idle_flops
        chunks: list[Chunk] = []
        claimed: set[bytes | None] = set()
        for row in self._in_order(self._slices):
            key = self._pool.next_key(row)
            if key is not None and key in claimed:
                continue  # another row is computing this page, and it will be in the cache
            # Paused images first: they may hold the places that the row's other images wait for.
            if not all(map(self._images.encode, sorted(_images_ahead(row), key=self._images.is_paused, reverse=True))):
                continue
            row.request.encodings |= self._images.take_intervals(_images_ahead(row))
            if budget.left <= 0 or tokens_left == 0:
                break
            claimed.add(key)
            count = next(budget.ranges(len(row) - row.computed, self._token_flops(row), tokens_left)).stop
            chunks.append(Chunk(row, row.computed, row.computed + count))
            tokens_left -= count
            if chunks[-1].stop == len(row) and budget.left > shared_flops:
                # A first token is due, and should no more wait for others' work than a running row's would.
                granted, budget.left = granted - budget.left + shared_flops, shared_flops
        self._slices += 1
        return chunks, granted - budget.left

    def retain_images(self) -> None:
        self._images.retain(span for row in self.rows for span in _images_ahead(row))

    def wanted_images(self) -> Iterable[pb.StepReply.WantedImage]:
        spans = [(row.request.id, span) for row in self._in_order(self._slices) for span in _images_ahead(row)]
        owners = {span.digest: request_id for request_id, span in spans}
        for digest in self._images.wanted(span for _, span in spans):
            yield pb.StepReply.WantedImage(request_id=owners[digest], digest=digest)

    def _in_order(self, slice_number: int) -> list[Row]:
        rows = sorted(self.rows, key=lambda row: (self._flops_left(row), row.request.id))
        if rows and slice_number % _OLDEST_FIRST_EVERY == 0:
            oldest = min(rows, key=lambda row: row.request.id)
            rows.sort(key=lambda row: row is not oldest)
        return rows

    def _flops_left(self, row: Row) -> float:
        return (len(row) - row.computed) * self._flops_per_token + sum(map(self._images.flops_left, _images_ahead(row)))

    def _token_flops(self, row: Row) -> int:
        """The cost of a token in the middle of the row's next chunk, roughly."""
        return self._flops_per_token + self._flops_per_key * (row.computed + min(len(row) - row.computed, 256) // 2)
