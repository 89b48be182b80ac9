"""How pixels reach the shard: in the simulation, where a test ends each upload, and then over real gRPC."""

import random
from unittest.mock import patch

import numpy as np
import psutil
import pytest

from tests.support.engines import chat, finished, greedy, outcome, running, until
from tests.support.pictures import picture
from tests.support.simulation import Simulation, image, text
from trifocal_proto import generate_pb2 as pb
from trifocal_proto import uploads
from trifocal_router.params import Params
from trifocal_router.scheduling import pixel_transfers
from trifocal_shard.cache import encoder_cache

SMALL = 10  # tokens, of three bytes each
LARGE = 40


@pytest.fixture
def small_limits(monkeypatch):
    """Two small images fit in a Prefill, a large one is uploaded, and three large ones may be ahead."""
    monkeypatch.setattr(pixel_transfers, "INLINE_BYTES", 2 * 3 * SMALL)
    monkeypatch.setattr(pixel_transfers, "BYTES_AHEAD", 3 * 3 * LARGE)
    monkeypatch.setattr(encoder_cache, "_PIXEL_BYTES_AHEAD", 3 * 3 * LARGE)


class UploadingSimulation(Simulation):
    """Keeps the shard's uploads as its service does, and records the Prefills."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.under_way = []
        self.prefills = []

    def upload_moves(self):
        self.under_way += self.scheduler.pixels.take_new_uploads()
        if not self.under_way:
            return False
        upload = self.under_way.pop(0)
        self.shard.uploads[upload.id] = upload.pixels.flatten()
        self.scheduler.pixels.end_upload(upload.id)
        return True

    def shard_moves(self):
        self.calls += self.scheduler.next_calls()
        call = self.calls[0] if self.calls else None
        has_moved = super().shard_moves()
        if isinstance(call, pb.PrefillCall):
            self.prefills.append(call)
            for pixels in call.pixels:
                if pixels.upload_id:
                    del self.shard.uploads[pixels.upload_id]
        elif isinstance(call, pb.FilterCall):
            for upload_id in call.upload_ids:
                del self.shard.uploads[upload_id]
        return has_moved

    def crash(self):
        super().crash()
        self.under_way = []

    def run_with_uploads(self):
        for _ in range(10_000):
            if not (self.router_moves() | self.shard_moves() | self.upload_moves()):
                return
        raise AssertionError("the simulation does not come to rest")

    def sent_digests(self):
        return [pixels.digest for call in self.prefills for pixels in call.pixels]


def ask(simulation, *pieces, max_tokens=1):
    return simulation.submit([*pieces, text(0, 3)], Params(max_tokens=max_tokens, seed=0, ignore_eos=True))


def alone(*pieces, max_tokens=1):
    simulation = UploadingSimulation()
    generation = ask(simulation, *pieces, max_tokens=max_tokens)
    simulation.run_with_uploads()
    return outcome(generation)


@pytest.mark.parametrize("tokens", [SMALL, LARGE])
def test_pixels_come_in_the_call_that_brings_their_request(small_limits, tokens):
    simulation = UploadingSimulation()
    generation = ask(simulation, image(0, tokens))
    simulation.run_with_uploads()
    (pixels,) = simulation.prefills[0].pixels
    assert simulation.prefills[0].requests and bool(pixels.upload_id) == (tokens == LARGE)
    assert generation.choices[0].finish and not any(step.wanted_images for step in simulation.steps)


def test_no_call_has_more_than_a_few_pixels_inside(small_limits):
    simulation = UploadingSimulation()
    generations = [ask(simulation, image(seed, SMALL)) for seed in range(8)]
    simulation.run_with_uploads()
    assert all(generation.choices[0].finish for generation in generations)
    inside = [sum(len(pixels.data) for pixels in call.pixels) for call in simulation.prefills]
    assert max(inside) == pixel_transfers.INLINE_BYTES


def test_others_are_served_during_an_upload(small_limits):
    simulation = UploadingSimulation()
    photo = ask(simulation, image(0, LARGE))
    other = ask(simulation, image(1, SMALL), max_tokens=20)
    simulation.run()
    assert other.choices[0].finish and not photo.has_started and simulation.scheduler.awaits_reply
    simulation.run_with_uploads()
    assert photo.choices[0].finish


def test_an_image_that_is_on_its_way_or_lately_seen_is_sent_once(small_limits):
    simulation = UploadingSimulation()
    generations = []
    for seeds in [1, 2], [3]:
        generations += [ask(simulation, text(seed, 5), image(0, LARGE)) for seed in seeds]
        simulation.run_with_uploads()
    assert all(generation.choices[0].finish for generation in generations)
    assert len(simulation.sent_digests()) == 1


def test_an_image_is_not_lately_seen_once_others_have_filled_the_cache(small_limits):
    simulation = UploadingSimulation(pages=4, embedding_bytes=0)
    for seed in 0, 1, 2, 3, 0:
        ask(simulation, image(seed, LARGE))
        simulation.run_with_uploads()
    assert len(simulation.sent_digests()) == 5 and not any(step.wanted_images for step in simulation.steps)


def test_after_a_wrong_guess_the_shard_asks_and_gets_no_empty_steps_meanwhile(small_limits):
    simulation = UploadingSimulation(prefix_caching=False, embedding_bytes=0)
    first = ask(simulation, image(0, LARGE))
    simulation.run_with_uploads()
    again = ask(simulation, image(0, LARGE))
    simulation.run(limit=20)
    assert simulation.steps[-1].wanted_images and not again.has_started
    simulation.run_with_uploads()
    assert outcome(again) == outcome(first)


def test_few_uploads_wait_in_the_shard_and_those_of_requests_that_left_are_dropped(small_limits):
    simulation = UploadingSimulation(max_rows=1)
    generations = [ask(simulation, image(seed, LARGE)) for seed in range(10)]
    while simulation.upload_moves():
        pass
    assert len(simulation.shard.uploads) == 3
    for generation in generations[:4]:  # the last leaves during its upload
        generation.end()
    simulation.run_with_uploads()
    assert not simulation.shard.uploads and len(simulation.sent_digests()) == 6
    assert all(generation.choices[0].finish for generation in generations[4:])


@pytest.mark.parametrize("seed", range(6))
def test_answers_do_not_depend_on_when_uploads_end(small_limits, seed):
    """With cancels, preemptions and a crash, and with images that requests share."""
    rng = random.Random(seed)
    simulation = UploadingSimulation(
        pages=rng.choice([6, 60]), prefix_caching=seed % 2, embedding_bytes=rng.choice([0, 400]), max_rows=4
    )
    expected = {}
    for tick in range(500):
        event = rng.random()
        if tick == 250:
            simulation.crash()
        elif event < 0.06:
            pieces = [image(rng.randrange(4), rng.choice([SMALL, LARGE])) for _ in range(rng.randint(1, 3))]
            expected[ask(simulation, *pieces, max_tokens=30)] = alone(*pieces, max_tokens=30)
        elif event < 0.08 and (going := [generation for generation in expected if not generation.ended]):
            leaver = rng.choice(going)
            leaver.end()
            del expected[leaver]
        else:
            rng.choice([simulation.upload_moves, simulation.shard_moves, *[simulation.router_moves] * 2])()
    simulation.run_with_uploads()
    assert expected and all(outcome(generation) == answer for generation, answer in expected.items())
    assert simulation.is_shard_empty() and not simulation.shard.uploads

    generations = [ask(simulation, image(seed, LARGE)) for seed in range(10, 14)]
    assert len(simulation.scheduler.pixels.take_new_uploads()) == len(generations) - 1  # all the room is free again


@pytest.mark.parametrize("size", [1, 127, 128, 16384, uploads.PIECE_BYTES, 2 * uploads.PIECE_BYTES + 5])
def test_pieces_are_what_protobuf_would_write(size):
    data = np.random.default_rng(0).bytes(size)
    parts = [data[start : start + uploads.PIECE_BYTES] for start in range(0, size, uploads.PIECE_BYTES)]
    expected = [pb.UploadPiece(upload_id=300, total_bytes=size, data=part).SerializeToString() for part in parts]
    assert list(uploads.serialized_pieces(300, memoryview(data))) == expected


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
async def test_an_upload_gives_the_same_answer_and_is_serialized_once_for_all_ranks(qwen, monkeypatch, ranks):
    request = greedy(chat(picture(0, 200, 150), "What?"), 8)
    async with running(qwen, num_shard=ranks, prefix_caching=False, image_cache_mb=0) as engine:
        inside = await finished(engine, request)
        monkeypatch.setattr(pixel_transfers, "INLINE_BYTES", 0)
        monkeypatch.setattr(uploads, "PIECE_BYTES", 10_000)
        with patch("trifocal_router.shard_client.serialized_pieces", wraps=uploads.serialized_pieces) as serialize:
            uploaded = await finished(engine, request)
        assert outcome(uploaded) == outcome(inside) and serialize.call_count == 1


async def test_a_failed_upload_replaces_the_shard_and_its_request_goes_on(qwen, forked_shards, monkeypatch):
    def all_but_the_last(upload_id, data):
        monkeypatch.setattr("trifocal_router.shard_client.serialized_pieces", uploads.serialized_pieces)
        return list(uploads.serialized_pieces(upload_id, data))[:-1]

    async with running(qwen) as engine:
        monkeypatch.setattr(pixel_transfers, "INLINE_BYTES", 0)
        monkeypatch.setattr(uploads, "PIECE_BYTES", 10_000)
        monkeypatch.setattr("trifocal_router.shard_client.serialized_pieces", all_but_the_last)
        first_info = engine.info
        generation = await finished(engine, greedy(chat(picture(0), "What?"), 8, ignore_eos=True))
        assert generation.generated_tokens == 8 and engine.info is not first_info


@pytest.mark.slow
async def test_the_watchdog_replaces_a_shard_that_hangs_in_an_upload(qwen, forked_shards):
    spawned = []
    async with running(qwen, spawned=spawned, shard_timeout=2, max_pixels=3_000_000) as engine:
        await finished(engine, greedy(chat(picture(0, 700, 700), "What?"), 1))
        first_info = engine.info
        psutil.Process(spawned[0].pid).suspend()
        stuck = await engine.start(greedy(chat(picture(1, 2000, 1500), "What?"), 1))  # more than the socket holds
        stuck.end()
        await until(lambda: engine.info is not first_info)
        assert (await finished(engine, greedy(chat(picture(2, 700, 700), "What?"), 1))).generated_tokens == 1
