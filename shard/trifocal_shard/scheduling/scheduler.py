"""The requests in the shard: where their rows are, and which of them goes when pages run out."""

from collections.abc import Callable

from llguidance import LLMatcher

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.page_pool import OutOfPagesError, PagePool, pages_for
from trifocal_shard.rows import Request, Row
from trifocal_shard.scheduling.batch import EMPTY_BATCH, VlmBatch
from trifocal_shard.scheduling.prefill_queue import PromptQueue


class Roster:
    """A row is either waiting in `prompts` or running in one of `batches`."""

    def __init__(self, pool: PagePool, prompts: PromptQueue) -> None:
        self.pool, self.prompts = pool, prompts
        self.requests: dict[int, Request] = {}
        self.batches: dict[int, VlmBatch] = {}
        self.preemptions = 0

    def batch(self, batch_id: int) -> VlmBatch:
        return self.batches.get(batch_id, EMPTY_BATCH)

    def admit(self, message: pb.NewRequest, matcher: LLMatcher | None) -> None:
        request = self.requests[message.id] = Request(message, matcher)
        self.prompts.rows += request.rows

    def reserve(self, needs: list[tuple[Row, int]], reply: pb.StepReply) -> list[tuple[int, int]]:
        """Find pages for each row up to a token, oldest request first. Returns the pages to copy before the step."""
        copies: dict[int, list[tuple[int, int]]] = {}
        for row, stop in sorted(needs, key=lambda need: need[0].request.id):
            while row.request.id in self.requests:
                try:
                    self.pool.reserve(row, stop, copies.setdefault(row.request.id, []))
                    break
                except OutOfPagesError:
                    copies.pop(self._hand_back_youngest(reply), None)
        return [copy for of_request in copies.values() for copy in of_request]

    def drop(self, doomed: Callable[[Row], bool]) -> None:
        self.prompts.rows = [row for row in self.prompts.rows if not doomed(row)]
        for batch_id, batch in self.batches.items():
            self.batches[batch_id] = batch.filter([index for index, row in enumerate(batch.rows) if not doomed(row)])
        for request in list(self.requests.values()):
            for row in list(filter(doomed, request.rows)):
                self.pool.release(row)
            if not request.rows:
                del self.requests[request.id]

    def report(self, reply: pb.StepReply) -> pb.StepReply:
        promised = sum(pages_for(len(row) + 1) - len(row.pages) for row in self.prompts.rows)
        reply.free_pages = self.pool.free - promised - sum(map(len, self.batches.values()))
        reply.waiting_rows = len(self.prompts.rows)
        return reply

    def _hand_back_youngest(self, reply: pb.StepReply) -> int:
        youngest = max(self.requests)
        if len(self.requests) == 1:
            reply.failures.add(request_id=youngest, message="the request needs more pages than the cache has")
        else:
            reply.preempted.append(youngest)
            self.preemptions += 1
        self.drop(lambda row: row.request.id == youngest)
        return youngest
