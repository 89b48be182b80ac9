"""The bound on the images that a shard holds, in the simulation. It is checked on the tensors that are really alive."""

import random
import weakref

import pytest

from tests.support.simulation import Simulation, image, text
from trifocal_router.fairness.ticket import Ticket
from trifocal_router.params import Params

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

    def _watched_encode(self, images, budget):
        sizes = {object(): each.shape[1] for each in images}
        self.alive |= sizes
        self.most_beside_largest = max(self.most_beside_largest, sum(self.alive.values()) - max(self.alive.values()))
        try:
            embeddings = yield from self._encode(images, budget)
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


@pytest.mark.parametrize(
    "newcomer",
    [
        lambda seed: [image(seed, 60)],
        lambda seed: [text(seed, 200)],
        lambda seed: [text(seed, 1), image(0, 120), text(seed, 150)],
    ],
    ids=["images that keep the room full", "texts that leave no work for the one inside", "one image that all need"],
)
def test_a_large_image_is_not_starved_of_room(newcomer):
    simulation = Watched(embedding_bytes=1 << 20)
    large = simulation.submit([text(0, 600), image(1000, 200)], params())
    simulation.submit([image(0, 120), text(1, 300)], params())
    for seed in range(1, 600):
        if len(simulation.shard.running.prefilling) < 8:
            simulation.submit(newcomer(seed), params())
        simulation.step()
        if large.ended:
            break
    assert large.ended and simulation.shard.running.prefilling


def test_a_callers_large_image_does_not_wait_for_all_of_anothers():
    for delay in range(4):  # in every phase of the slices that go by the order
        simulation = Watched()
        for seed in range(10):
            simulation.submit([image(seed, 150)], params(), Ticket(1))
        simulation.step(4 + delay)
        other = simulation.submit([image(99, 200)], params(), Ticket(2))
        simulation.run(until=lambda: other.ended)  # noqa: B023
        assert len(simulation.tower.group_sizes) <= 4


def test_a_suspects_image_does_not_wait_for_those_that_others_have_paused():
    simulation = Simulation()
    suspect = simulation.submit([text(0, 300), image(0, 200)], params())
    simulation.run(until=lambda: simulation.steps)
    simulation.crash()
    others = [simulation.submit([image(size, size)], params()) for size in (900, 800)]
    simulation.run(until=lambda: suspect.ended, limit=2000)
    assert suspect.choices[0].finish and not any(each.ended for each in others)
