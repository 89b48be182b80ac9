"""The real scheduler and the real shard engine, joined by a list, around a model that only hashes.

The model keeps a simulated KV cache and reads each row's history back through its pages. A page that is
shared, copied, evicted or matched wrongly therefore changes the answer. The pages are audited after every call.
A model with states has recurrent layers too, whose memory of a row must agree with that row's pages at every sample.
"""

import hashlib
import random
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

from tests.support.simulated_states import HashingStates, hashed
from trifocal_kernels.operands import NO_ADAPTER, NO_STATE
from trifocal_models.processor import PreparedImage, Size
from trifocal_models.ranks import ONE_RANK
from trifocal_proto import generate_pb2 as pb
from trifocal_router.adapters import with_adapter
from trifocal_router.generation import Generation
from trifocal_router.intake.draft_sources import with_draft_sources
from trifocal_router.intake.pieces import join_pieces
from trifocal_router.scheduling.scheduler import Scheduler
from trifocal_shard.cache.hybrid_cache import row_states
from trifocal_shard.cache.page_pool import PAGE_SIZE, pages_for
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.step_inputs import StepInputs
from trifocal_shard.sampling.output import SampledTokens

VOCABULARY, EOS, MARKER, POISON = 26, 0, 99, 666
TOKEN_FLOPS = 1000
FLOPS_PER_SECOND = 400_000
NEVER_CHOSEN = 77  # a token for wrong drafts
TOKENIZER = SimpleNamespace(hidden_ids=lambda _: {EOS}, control_ids={}, token_bytes=lambda id_: bytes([ord("a") + id_]))
SHARD_TOKENIZER = SimpleNamespace(
    is_special_token=lambda id_: id_ == EOS,
    decode_bytes=lambda ids: bytes(ord("a") + id_ for id_ in ids),
    tokenize_bytes=lambda text: [letter - ord("a") if letter >= ord("a") else NEVER_CHOSEN for letter in text],
)


class PoisonError(Exception):
    """The model raises this at the fifth token of a request whose seed is POISON."""


@dataclass
class ListedOutput:
    tokens: list  # for each sample, its ids and its log-probabilities: the chosen token's, and then the likeliest
    was_read: bool = False

    def read_tokens(self):
        self.was_read = True
        packed = np.full((len(self.tokens), 2, 1 + VOCABULARY), -np.inf, np.float32)
        for target, (ids, logprobs) in zip(packed, self.tokens, strict=True):
            target[:, : len(ids)] = ids, logprobs
        return SampledTokens(packed)

    def read_prompt_scores(self):
        return []


class HashingRunner:
    """For each token, its cache has the id, the three positions, and a sum of the image embedding and the adapter."""

    flops_per_token, flops_per_key, flops_per_scored_token = TOKEN_FLOPS, 0, 9 * TOKEN_FLOPS
    device = torch.device("cpu")

    def __init__(self, pages, states):
        self.states = states
        self.recurrent = HashingStates(states)
        self.cache = np.zeros((pages, PAGE_SIZE, 5), np.int64)
        self.most_prompt_tokens = self.steps = self.steps_ahead = 0
        self.last_output = ListedOutput([], was_read=True)
        self.should_fail = lambda: False  # asked at every launch

    def forward(self, plan, slots, images, previous):
        if self.should_fail():
            raise PoisonError
        self.steps += 1
        self.steps_ahead += not self.last_output.was_read
        if not plan.has_tokens:
            return None
        for copy in plan.copies.pages:
            self.cache[copy.destination] = self.cache[copy.source]
        inputs = StepInputs.gather(plan, slots)
        if plan.pending_samples is not None:
            for index, sample in enumerate(plan.pending_samples):
                if sample >= 0:
                    inputs.input_ids[index] = previous.tokens[sample][0][0]
        embeddings = np.zeros(len(inputs.input_ids), np.int64)
        parts = [images.embeddings(span)[tokens] for chunk in plan.prefills for span, tokens in chunk.image_parts()]
        if parts:
            embeddings[inputs.image_tokens] = np.concatenate(parts)
        if inputs.adapters is not None:
            embeddings += (inputs.adapters - NO_ADAPTER) << 20
        entries = np.column_stack([inputs.input_ids, inputs.position_ids.T, embeddings])
        self.cache.reshape(-1, 5)[inputs.slot_mapping] = entries
        if self.states:
            self.state_by_token = self.recurrent.forward(entries, inputs.states, plan.copies.states)
        self.most_prompt_tokens = max(self.most_prompt_tokens, sum(chunk.stop - chunk.start for chunk in plan.prefills))
        return inputs.with_a_row_for_each_token()

    def sample(self, by_token, samples, slots):
        seeds = slots.settings["seed"][samples.slots]
        columns = zip(samples.rows, samples.logits_indexes, seeds, samples.generated, strict=True)
        self.last_output = ListedOutput([self.choose(by_token, *sample) for sample in columns])
        return self.last_output

    def choose(self, by_token, row, logits_index, seed, generated):
        if seed == POISON and generated == 4:
            raise PoisonError
        history = self.cache[by_token.page_table[logits_index]].reshape(-1, 5)[: by_token.key_counts[logits_index]]
        assert not self.states or self.state_by_token[logits_index] == hashed(history)
        rng = random.Random(hashlib.sha256(history.tobytes() + f"{seed} {generated}".encode()).digest())
        ids = rng.sample(range(VOCABULARY), max(1, row.group.beam_candidates))
        logprobs = sorted((-rng.random() for _ in ids), reverse=True)
        return ids[:1] + ids, logprobs[:1] + logprobs

    def keep_drafts(self, kept):
        if kept and self.states:
            self.recurrent.keep_drafts(kept)

    def synchronize(self):
        pass


class CopyingTower:
    """An image of n pixels has n tokens, whose embeddings are the pixels' values, and more with an adapter."""

    ranks, device = ONE_RANK, torch.device("cpu")

    def __init__(self):
        self.group_sizes = []

    def joint_flops(self, shapes):
        return sum(width for _, width, *_ in shapes) * 10 * TOKEN_FLOPS

    def encode(self, images, budget, adapter):
        self.group_sizes.append(len(images))
        for _ in budget.ranges(sum(image.shape[1] for image in images) * 10, TOKEN_FLOPS, 1000):
            yield
        return [image[0, :, 0, 0].to(torch.int64) + ((adapter - NO_ADAPTER) << 10) for image in images]


def image(seed, tokens):
    pixels = np.random.default_rng(seed).integers(1, 256, (1, tokens, 1, 3), np.uint8)
    positions = np.indices((1, 2, tokens // 2), np.int32).reshape(3, -1)
    ids = np.full(tokens, MARKER, np.int32)
    return PreparedImage(
        pixels, ids, ids == MARKER, positions, hashlib.sha256(pixels.tobytes()).digest(), Size(*pixels.shape[1:3])
    )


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
        drafter=None,
        max_rows=128,
        seconds_per_row=0,
        states=0,
        max_running=None,
        is_audited=True,
    ):
        self.runner, self.tower = HashingRunner(pages, states), CopyingTower()
        config = pb.WarmupCall(
            prefix_caching=prefix_caching,
            encoder_cache_bytes=embedding_bytes,
            max_batch_prefill_tokens=max_prefill_tokens,
            overlap_scheduling=overlap_scheduling,
        )
        self.new_shard = partial(EngineCore, self.runner, self.tower, pages, config, drafter=drafter)
        self.shard = self.new_shard()
        self.content_by_key = {}  # of every page that has been in the prefix cache
        self.info = pb.ShardInfo(
            vocab_size=100,
            max_total_tokens=pages * PAGE_SIZE,
            page_size=PAGE_SIZE,
            pages=pages,
            states=states,
            row_states=row_states(states) if states else 0,
            overlap_scheduling=overlap_scheduling,
            tower_adapters=[1, 2],
            decode_step_seconds=0.01,
            prompt_flops_per_second=FLOPS_PER_SECOND / 10,  # a poor first guess, for the router to correct
        )
        self.scheduler = Scheduler(self.info, 0.15, max_rows, max_running)
        self.max_rows = max_rows
        self.max_running = max_running
        self.seconds_per_row = seconds_per_row
        self.is_audited = is_audited
        self.has_had_trial = False
        self.calls, self.replies = deque(), deque()
        self.steps = []  # every step's reply

    def submit(self, pieces, params, ticket=None, adapter=None):
        prompt = with_draft_sources(with_adapter(join_pieces(pieces), adapter, self.info), params.prediction)
        generation = Generation(prompt, params, TOKENIZER, [EOS], ticket=ticket)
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
            replies.append(self.shard.abort_all("poison"))
        if self.is_audited:
            self.audit()
        if isinstance(replies[0], pb.StepReply):
            for reply in replies:
                reply.seconds = 0.01 * bool(reply.decoded_rows) + reply.prompt_flops / FLOPS_PER_SECOND
                reply.seconds += self.seconds_per_row * reply.decoded_rows
            self.steps += replies
            self.replies += [*replies, None]
        return True

    @property
    def free_pages(self):
        return self.shard.health().free_pages

    def is_shard_empty(self):
        running = self.shard.running
        has_rows = running.groups or running.rows or running.prefilling or any(running.batches.values())
        is_cache_free = self.free_pages == self.info.pages and running.states.free == self.info.states
        return not has_rows and running.slots.used == 0 and is_cache_free

    def audit(self):
        """Every row, slot and page is accounted for, and the prefix cache holds only tokens that rows have kept."""
        running = self.shard.running
        pool = running.kv_cache.pool
        rows = running.prefilling + [row for batch in running.batches.values() for row in batch.rows]
        assert sorted(row.slot for row in rows) == sorted(running.rows) and running.slots.used == len(rows)
        self.has_had_trial |= bool(self.scheduler.quarantine)
        assert len(rows) <= self.max_rows * (2 if self.has_had_trial else 1)  # a suspect lends some of its rows
        assert not self.max_running or len(running.groups) <= self.max_running
        assert Counter(row.group for row in rows) == {group: group.row_count for group in running.groups.values()}

        references = Counter(page for row in rows for page in running.kv_cache.pages(row))
        assert references == {page: count for page, count in enumerate(pool.ref_counts) if count}
        assert sorted([*references, *pool.free_list, *pool.evictable]) == list(range(pool.size))

        pending = self.shard._pending
        cached = set(pool.page_by_key.values())
        assert set(pool.evictable) == cached - set(references)
        for row in rows:
            pages = running.kv_cache.pages(row)
            drafted = pending.rows.count(row) - 1 if pending and row in pending.rows else 0
            assert len(pages) <= pages_for(len(row) + drafted)
            assert cached.isdisjoint(pages[row.computed // PAGE_SIZE :])
            stored = self.runner.cache[pages].reshape(-1, 5)[: row.computed]
            assert np.array_equal(stored[:, 0], row.token_ids(0, row.computed))
        for key, page in pool.page_by_key.items():
            assert NEVER_CHOSEN not in self.runner.cache[page, :, 0]
            content = self.runner.cache[page].tobytes()
            assert self.content_by_key.setdefault(key, content) == content

        states = running.states
        held = Counter(state for row in rows for state in [row.state, *row.snapshots.values()] if state != NO_STATE)
        assert held == {state: count for state, count in enumerate(states.ref_counts) if count}
        assert sorted([*held, *states.free_list, *states.evictable]) == list(range(states.size))
        for key, state in states.page_by_key.items():
            content = self.runner.recurrent.values[state]
            assert self.content_by_key.setdefault(("snapshot", key), content) == content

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
