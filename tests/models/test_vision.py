"""The vision tower's pauses, and what it charges for its work."""

import pytest
import torch

from tests.support.pictures import picture
from tests.support.twins import DENSE_TWINS
from trifocal_kernels.select import tuned_kernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import Ranks
from trifocal_models.vision.budget import FlopsBudget
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_router.intake.prompt import PromptBuilder


@pytest.fixture(scope="module", params=DENSE_TWINS)
def tower_and_images(request):
    checkpoint = Checkpoint(request.getfixturevalue(request.param))
    tower = ModelConfig(checkpoint).load(tuned_kernels(torch.device("cpu"), torch.bfloat16)).tower
    processor = PromptBuilder(checkpoint).processor
    sizes = [(60, 90), (100, 50), (600, 500)]
    return tower, [torch.tensor(processor.prepare(picture(0, *size)).pixels) for size in sizes]


def test_the_tower_gives_the_same_bits_however_it_is_paused_or_grouped(tower_and_images):
    tower, images = tower_and_images

    def encode(pixels, flops_per_slice):
        budget, most_overdrawn, slices = FlopsBudget(flops_per_slice), 0, 1
        progress = tower.encode(pixels, budget)
        try:
            while True:
                next(progress)
                if budget.left <= 0:
                    most_overdrawn, slices, budget.left = max(most_overdrawn, -budget.left), slices + 1, flops_per_slice
        except StopIteration as finished:
            return finished.value, slices, most_overdrawn

    alone = [encode([image], 1e18)[0][0] for image in images]
    total = sum(tower.flops(image.shape) for image in images)
    together, slices, overdrawn = encode(images, total / 30)
    assert all(map(torch.equal, alone, together))
    assert slices > 20 and overdrawn < total / 60


@pytest.mark.parametrize("ranks", [Ranks(), Ranks(1, 2)], ids=["one rank", "two ranks"])
def test_the_work_is_known_exactly_from_the_shapes(tower_and_images, ranks, monkeypatch):
    tower, images = tower_and_images
    monkeypatch.setattr(Ranks, "all_reduce", lambda self, x: x)
    encoder = DataParallelEncoder(tower, ranks)
    for together in images[:1], images[:2], images:
        budget = FlopsBudget(2**50)
        list(encoder.encode(together, budget))
        assert 2**50 - budget.left == encoder.joint_flops([image.shape for image in together])
