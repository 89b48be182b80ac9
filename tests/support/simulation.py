"""The real scheduler and the real shard engine, joined by a list, around a model that only hashes.

The model keeps a simulated KV cache and reads each row's history back through its pages. A page that is
shared, copied, evicted or matched wrongly therefore changes the answer.
"""

import hashlib
import random
from collections import deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from trifocal_models.processor import PreparedImage
from trifocal_models.ranks import ONE_RANK
from trifocal_proto import generate_pb2 as pb
from trifocal_router.generation import Generation
from trifocal_router.intake.prompt import join_pieces
from trifocal_router.scheduling.scheduler import Scheduler
from trifocal_shard.cache.page_pool import PAGE_SIZE, PagePool
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.encoder import ImageStore
from trifocal_shard.sampling.beams import candidates_per_step

VOCABULARY, EOS, MARKER, POISON = 26, 0, 99, 666
TOKEN_FLOPS = 1000
FLOPS_PER_SECOND = 400_000
TOKENIZER = SimpleNamespace(special_ids={EOS}, control_ids={}, token_bytes=lambda id_: bytes([ord("a") + id_]))


class PoisonError(Exception):
    """The model raises this at the fifth token of a request whose seed is POISON."""


@dataclass
class ListedDraws:
    tokens: list

    def read(self):
        return self.tokens

    def keep(self, rows):
        return ListedDraws([self.tokens[row] for row in rows])


class HashingRunner:
    flops_per_token, flops_per_key = TOKEN_FLOPS, 0

    def __init__(self, pages):
        self.cache = np.zeros((pages, PAGE_SIZE, 5), np.int64)
        self.most_prompt_tokens = self.steps_ahead = 0

    def forward(self, batch, chunks, copies, images, unread=None):
        for source, destination in copies:
            self.cache[destination] = self.cache[source]
        input_ids = [token.id for token in unread.read()] if unread else batch.input_ids
        self.steps_ahead += unread is not None
        for row, token_id, position in zip(batch.rows, input_ids, batch.position_ids.T, strict=True):
            self.write(row, row.computed, [[token_id, *position, 0]])
        for chunk in chunks:
            row, bounds = chunk.row, (chunk.start, chunk.stop)
            entries = np.column_stack(
                [row.token_ids(*bounds), row.position_ids(*bounds).T, np.zeros(chunk.stop - chunk.start, int)]
            )
            for span, part in chunk.image_parts():
                entries[span.token_indexes[part] - chunk.start, 4] = images.embeddings(span)[part].numpy()
            self.write(row, chunk.start, entries)
        self.most_prompt_tokens = max(self.most_prompt_tokens, sum(chunk.stop - chunk.start for chunk in chunks))

    def write(self, row, start, entries):
        for index, entry in enumerate(entries, start):
            self.cache[row.pages[index // PAGE_SIZE], index % PAGE_SIZE] = entry

    def no_draws(self):
        return ListedDraws([])

    def sample(self, hidden, last_tokens, rows, unread=None):
        tokens = []
        for row in rows:
            if row.request.seeds.get(0) == POISON and len(row.generated) + (unread is not None) == 4:
                raise PoisonError
            history = self.cache[row.pages].reshape(-1, 5)[: len(row) + (unread is not None)]
            rng = random.Random(
                hashlib.sha256(history.tobytes() + str(row.request.seeds[row.choice]).encode()).digest()
            )
            ids = rng.sample(range(VOCABULARY), max(1, candidates_per_step(row.request)))
            logprobs = sorted((-rng.random() for _ in ids), reverse=True)
            tokens.append(pb.Token(id=ids[0], logprob=logprobs[0]))
            if row.request.beam_width:
                tokens[-1].MergeFrom(pb.Token(top_ids=ids, top_logprobs=logprobs))
        return ListedDraws(tokens)


class CopyingTower:
    """An image of n pixels has n tokens, whose embeddings are the pixels' values."""

    ranks, device = ONE_RANK, torch.device("cpu")

    def __init__(self):
        self.group_sizes = []

    def flops(self, shape):
        return shape[1] * 10 * TOKEN_FLOPS

    def encode(self, images, budget):
        self.group_sizes.append(len(images))
        for _ in budget.ranges(sum(image.shape[1] for image in images) * 10, TOKEN_FLOPS, 1000):
            yield
        return [image[0, :, 0, 0].to(torch.int64) for image in images]


def image(seed, tokens):
    pixels = np.random.default_rng(seed).integers(1, 256, (1, tokens, 1, 3), np.uint8)
    positions = np.indices((1, 2, tokens // 2), np.int32).reshape(3, -1)
    ids = np.full(tokens, MARKER, np.int32)
    return PreparedImage(pixels, ids, ids == MARKER, positions, hashlib.sha256(pixels.tobytes()).digest())


def text(seed, tokens):
    return np.random.default_rng(seed).integers(1, VOCABULARY, tokens, np.int32)


class Simulation:
    def __init__(
        self,
        pages=1000,
        prefix_caching=True,
        embedding_bytes=1 << 20,
        max_prefill_tokens=4096,
        overlap_scheduling=False,
    ):
        self.runner, self.tower = HashingRunner(pages), CopyingTower()

        def new_shard():
            images = ImageStore(self.tower, embedding_bytes)
            return EngineCore(
                self.runner, PagePool(pages, prefix_caching), images, max_prefill_tokens, overlap_scheduling
            )

        self.new_shard, self.shard = new_shard, new_shard()
        self.info = pb.ShardInfo(
            vocab_size=100,
            max_total_tokens=pages * PAGE_SIZE,
            page_size=PAGE_SIZE,
            pages=pages,
            decode_step_seconds=0.01,
            prompt_flops_per_second=FLOPS_PER_SECOND / 10,  # a poor first guess, for the router to correct
        )
        self.scheduler = Scheduler(self.info, 0.15)
        self.calls, self.replies = deque(), deque()
        self.steps = []  # every step's reply

    def submit(self, pieces, params):
        generation = Generation(join_pieces(pieces), params, TOKENIZER, [EOS])
        generation.on_end = partial(self.scheduler.forget, self.scheduler.submit(generation))
        return generation

    def crash(self):
        """Calls and replies that were on their way are lost."""
        self.shard, self.calls, self.replies = self.new_shard(), deque(), deque()
        self.runner.cache[:] = 0
        self.scheduler.suspect(list(self.scheduler.running), "a crash")
        self.scheduler.reset(self.info)

    def shard_moves(self):
        """Run one call. Its replies reach the router only later."""
        self.calls += self.scheduler.next_calls()
        if not self.calls:
            return False
        call = self.calls.popleft()
        replies = []
        try:
            replies.extend(getattr(self.shard, type(call).__name__.removesuffix("Call").lower())(call))
        except PoisonError:
            replies.append(self.shard.hand_back_all("poison"))
        if isinstance(replies[0], pb.StepReply):
            for reply in replies:
                reply.seconds = 0.01 * bool(reply.decoded_rows) + reply.prompt_flops / FLOPS_PER_SECOND
            self.steps += replies
            self.replies += [*replies, None]
        return True

    def router_moves(self):
        if not self.replies:
            return False
        reply = self.replies.popleft()
        self.scheduler.end_call() if reply is None else self.scheduler.handle_reply(reply)
        return True

    def run(self, until=lambda: False, limit=100_000):
        for _ in range(limit):
            if until() or not (self.router_moves() | self.shard_moves()):
                return
        raise AssertionError("the simulation does not come to rest")
