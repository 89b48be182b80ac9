"""The bound on the images that a shard holds, in the simulation. It is checked on the tensors that are really alive."""

import random
import weakref

import pytest

from tests.support.simulation import EOS, TOKEN_FLOPS, TOKENIZER, Simulation, image, text
from trifocal_proto import generate_pb2 as pb
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.generation import Generation
from trifocal_router.intake.pieces import join_pieces
from trifocal_router.params import Params
from trifocal_router.scheduling.new_request import new_request
from trifocal_shard.cache.encoder_cache import NeededImage
from trifocal_shard.scheduling.image_room import ImageRoom
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.row import Row

ROOM = 100  # tokens
EMBEDDING_BYTES = 8  # of a token


class Watched(Simulation):
    """Follows every image from the start of its job until its embeddings are freed."""

    def __init__(self, embedding_bytes=0, **settings):
        super().__init__(pages=2000, embedding_bytes=embedding_bytes, **settings)
        self.shard._prefill_planner.image_room.tokens = ROOM
        self.alive = {}  # tokens, by a key for each encoding of an image
        self.most_beside_largest = 0
        self._encode = self.tower.encode
        self.tower.encode = self._watched_encode

    def _watched_encode(self, images, budget, adapter):
        sizes = {object(): each.shape[1] for each in images}
        self.alive |= sizes
        self.most_beside_largest = max(self.most_beside_largest, sum(self.alive.values()) - max(self.alive.values()))
        try:
            embeddings = yield from self._encode(images, budget, adapter)
        except GeneratorExit:
            for key in sizes:
                del self.alive[key]
            raise
        for key, tensor in zip(sizes, embeddings, strict=True):
            weakref.finalize(tensor, self.alive.pop, key)
        return embeddings

    def step(self, count=1):
        goal = len(self.steps) + count
        self.run(until=lambda: len(self.steps) >= goal)


def params(max_tokens=1):
    return Params(max_tokens=max_tokens, ignore_eos=True, seed=0)


def answer(generation):
    return [(token.id, token.logprob) for token in generation.choices[0].tokens]


def alone(pieces):
    simulation = Simulation(prefix_caching=False)
    generation = simulation.submit(pieces, params(2))
    simulation.run()
    return answer(generation)


def test_a_request_with_200_images_holds_few_of_them_and_encodes_each_once():
    simulation = Watched()
    generation = simulation.submit([image(seed, 10) for seed in range(200)], params())
    simulation.run()
    assert generation.images_encoded == sum(simulation.tower.group_sizes) == 200
    assert simulation.most_beside_largest <= ROOM and not simulation.alive


@pytest.mark.parametrize(
    "seed", [*range(18, 24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 60))]
)
def test_random_traffic_stays_within_the_room_and_ends_with_the_right_answers(seed):
    """Images come back in a prompt and between prompts, and requests leave while theirs are in the tower."""
    rng = random.Random(seed)
    cached_tokens = [0, 0, 150][seed % 3]
    simulation = Watched(
        cached_tokens * EMBEDDING_BYTES, overlap_scheduling=seed % 2, max_prefill_tokens=rng.choice([32, 4096])
    )
    asked = {}
    for number in range(14):
        pieces = [text(rng.choice([0, number]), rng.choice([1, 40]))]
        for _ in range(rng.choice([1, 2, 6])):
            pieces += [image(rng.randrange(3), rng.choice([2, 30, 60, 140])), text(0, rng.choice([0, 3]))]
        asked[simulation.submit(pieces, params(2), Ticket(rng.randrange(3)))] = pieces
        simulation.step(rng.choice([0, 1, 8]))
        leaver = rng.choice(list(asked))
        if rng.random() < 0.3 and not leaver.ended:
            del asked[leaver]
            leaver.end()
    simulation.run(limit=20_000)

    assert all(answer(generation) == alone(pieces) for generation, pieces in asked.items())
    assert simulation.most_beside_largest <= ROOM + cached_tokens
    assert sum(simulation.alive.values()) <= cached_tokens


def test_cached_images_far_ahead_in_prompts_are_not_kept_from_eviction():
    """Each prompt ends with images that were cached when it came. Together these are many times the cache."""
    simulation = Watched(embedding_bytes=200 * EMBEDDING_BYTES)
    for number in range(5):
        images = [image(10 * number + seed, 50) for seed in range(4)]
        warming = simulation.submit(images, params())
        simulation.run(until=lambda: warming.ended)  # noqa: B023
        simulation.submit([text(number, 4000), *images], params())
    simulation.run()
    assert simulation.most_beside_largest <= ROOM + 200


def test_a_small_image_passes_a_large_one_and_another_that_waits_for_it():
    simulation = Watched()
    large = [simulation.submit([image(seed, 900 - 100 * seed)], params()) for seed in range(2)]
    simulation.step(8)
    small = simulation.submit([image(9, 20)], params())
    simulation.step(12)
    assert small.ended and len(simulation.tower.group_sizes) == 2
    simulation.run()
    assert all(generation.ended for generation in large)


def test_a_callers_large_image_does_not_wait_for_all_of_anothers():
    for delay in range(4):  # in every phase of the slices that go by the order
        simulation = Watched()
        for seed in range(10):
            simulation.submit([image(seed, 150)], params(), Ticket(1))
        simulation.step(4 + delay)
        other = simulation.submit([image(99, 200)], params(), Ticket(2))
        simulation.run(until=lambda: other.ended)  # noqa: B023
        assert len(simulation.tower.group_sizes) <= 4


class Shard(Watched):
    """Makes the calls itself, in place of the router, to decide who is where when."""

    def __init__(self):
        super().__init__(prefix_caching=False)
        self.done = set()

    def slice(self, *arrivals, **fields):
        """Each arrival is a request's id, which is also its place in the order and its caller, and its pieces."""
        call = pb.PrefillCall(new_batch_id=1, flops=48 * TOKEN_FLOPS, idle_flops=48 * TOKEN_FLOPS, **fields)
        for request_id, pieces in arrivals:
            generation = Generation(join_pieces(pieces), params(), TOKENIZER, [EOS])
            call.requests.append(new_request(generation, request_id))
            call.requests[-1].order_key = call.requests[-1].caller = request_id
            for _, each in generation.prompt.images:
                call.pixels.add(digest=each.digest, data=each.pixels.tobytes())
        (reply,) = self.shard.prefill(call)
        self.done |= {done.request_id for done in reply.prompts_done}
        return reply


def test_short_texts_do_not_starve_a_large_image_by_starving_the_one_in_its_way():
    shard = Shard()
    shard.slice((1, [image(0, 120)]))
    shard.slice((0, [image(1, 150)]))
    for number in range(2, 400):
        shard.slice((number, [text(number, 60)]))
    assert {0, 1} <= shard.done and shard.shard.running.prefilling


def test_a_suspects_image_does_not_wait_for_those_that_others_have_paused():
    shard = Shard()
    shard.slice((0, [image(0, 90)]))
    shard.slice((1, [image(1, 40)]))
    assert len(shard.alive) == 2
    assert shard.slice((2, [image(2, 20)]), only_request=2).prompt_flops > 0


def test_an_abandoned_job_is_freed_although_a_launched_step_may_still_name_it():
    shard = Shard()
    shard.slice((0, [image(0, 90)]))
    (job,) = shard.shard._prefill_planner.image_room.paused_jobs()
    list(shard.shard.filter(pb.FilterCall(rows=[pb.FilterCall.Rows(request_id=0)])))
    assert job and not shard.alive


def rows_with(*images):
    """Return a row for each image, with its span, and the images as they are once their pixels have come."""
    generations = [Generation(join_pieces([each]), params(), TOKENIZER, [EOS]) for each in images]
    groups = [RowGroup(new_request(generation, number)) for number, generation in enumerate(generations)]
    needed = {span.digest: NeededImage(span, pixels=object()) for group in groups for span in group.images}
    return [(Row(group, slot=group.id), group.images[0]) for group in groups], needed


def test_a_reservation_admits_only_what_leaves_room_for_its_image():
    """Otherwise, newcomers that all need the image inside would keep it there for ever."""
    pairs, needed = rows_with(image(0, 120), image(1, 300), image(0, 120), image(2, 60), image(3, 60))
    inside, waiting, same_image, small, second_small = pairs
    room = ImageRoom(ROOM)
    assert room.claim(*inside) and not room.claim(*waiting)
    room.wait(*waiting, is_first_in_order=False)
    assert not room.claim(*same_image) and room.claim(*small)
    room.release([row for row, _ in pairs[1:]], needed)
    assert not room.claim(*second_small) and room.claim(*waiting)


def test_the_first_in_the_order_gets_the_next_reservation():
    pairs, needed = rows_with(*(image(seed, 120) for seed in range(4)))
    inside, urgent, also_urgent, first = pairs
    room = ImageRoom(ROOM)
    assert room.claim(*inside)
    for pair in urgent, also_urgent, first:
        room.wait(*pair, is_first_in_order=pair is first)
    room.release([row for row, _ in pairs[1:]], needed)
    assert not room.claim(*first) and room.claim(*urgent)
    room.release([row for row, _ in pairs[2:]], needed)
    assert not room.claim(*also_urgent) and room.claim(*first)
