"""A step on the device that has no values."""

import pytest
import torch

from tests.support.engines import chat
from tests.support.launches import META, note_launches
from tests.support.pictures import picture
from tests.support.twins import TWINS
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import ONE_RANK
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_router.generation import Generation
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.params import Params
from trifocal_shard.cache.page_pool import PagePool
from trifocal_shard.execution.encoder import ImageStore
from trifocal_shard.execution.model_runner import Runner
from trifocal_shard.rows import Chunk, Request
from trifocal_shard.scheduling.batch import VlmBatch


@pytest.fixture
def launches(monkeypatch):
    return note_launches(monkeypatch)


@pytest.mark.parametrize("family", TWINS)
def test_the_model_runs_on_the_meta_device(launches, family, request):
    """There, reading a value back raises, and so does mixing in a tensor that was left on the CPU."""
    checkpoint = Checkpoint(request.getfixturevalue(family))
    model = ModelConfig(checkpoint).load(TritonKernels(META, torch.bfloat16))
    builder = PromptBuilder(checkpoint)
    prompt = builder.build(chat(picture(0), "What?"), 4096)
    generation = Generation(prompt, Params(max_tokens=9), builder.tokenizer, [])
    ((_, image),) = prompt.images

    images, pool, runner = (
        ImageStore(DataParallelEncoder(model.tower, ONE_RANK), 0),
        PagePool(64, False),
        Runner(model.decoder, 64),
    )
    waiting, decoding = Request(generation.message(0)).rows[0], Request(generation.message(1)).rows[0]
    images.retain(waiting.request.images)
    images.receive(image.digest, image.pixels.tobytes())
    images.budget.left = 1e18
    assert images.encode(waiting.request.images[0])
    decoding.append(5)
    for row in waiting, decoding:
        pool.reserve(row, len(row), [])
    pool.advance(decoding, len(prompt))
    hidden = runner.forward(VlmBatch.from_rows([decoding]), [Chunk(waiting, 0, len(prompt))], [(0, 1)], images)
    draws = runner.sample(hidden, [0], [decoding])
    runner.use_graphs(64)
    assert runner.forward(VlmBatch.from_rows([decoding]), [], [], images, draws).is_meta
    logits = model.decoder.logits(hidden)
    assert (logits.device, logits.shape) == (META, (1 + len(prompt), model.decoder.config.vocab_size))
    assert {"attend", "rotate_and_cache", "rms_norm", "gated_silu"} < {kernel.__name__ for kernel, *_ in launches}
