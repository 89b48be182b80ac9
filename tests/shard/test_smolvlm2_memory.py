"""The profile run covers SmolVLM2's videos, which have far more pixels for a token than Qwen's."""

import pytest

pytest.importorskip("triton")

from tests.support.full_size import CARDS, MODELS, full_size
from tests.support.smolvlm2 import REAL_MODEL
from tests.support.worst_traffic import Traffic, profiled_peak
from trifocal_models.loading.hub import find_checkpoint
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_shard.execution.model_runner import ModelRunner
from trifocal_shard.startup.warmup import new_core

PAGES = 4000
FRAMES = 105  # the most whose tokens and timestamps fit in the model's context


@pytest.mark.slow
def test_the_profile_run_covers_the_longest_videos(monkeypatch):
    checkpoint = find_checkpoint(REAL_MODEL)
    files = {"config.json": checkpoint.config, "preprocessor_config.json": checkpoint.image_config}
    monkeypatch.setitem(MODELS, REAL_MODEL, files)
    with full_size(REAL_MODEL) as loaded:
        shard = loaded._replace(processor=PromptBuilder(checkpoint).processor)  # which has a real tokenizer
        call = shard.warmup_call(encoder_cache_bytes=0, max_batch_rows=8)
        sizes, profiled = profiled_peak(shard, CARDS["L4"], call)
        without_video = shard.warmup_call(encoder_cache_bytes=0, max_batch_rows=8, largest_video_shape=[])
        assert profiled_peak(shard, CARDS["L4"], without_video)[1] < profiled

        runner = ModelRunner(shard.model.decoder, PAGES, sizes.logits_rows)
        traffic = Traffic(new_core(shard.model, runner, call, sizes._replace(pages=PAGES)))
        shard.live.reset_peak()
        start = shard.live.now
        for frames in FRAMES, 64, FRAMES:
            traffic.submit([((frames, 512, 512, 3), frames * 64)])
            traffic.slices(1, 2e12)
        traffic.finish_prompts(1e13)
        assert shard.live.peak - start <= profiled
