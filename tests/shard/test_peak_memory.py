"""The profile run beside the live bytes of real traffic, at real models' sizes on the `meta` device."""

import pytest
import torch
from torch import distributed
from torch.testing._internal.distributed.fake_pg import FakeStore

pytest.importorskip("triton")

from tests.shard.test_collectives import CollectiveLog
from tests.support.full_size import CARDS, HYBRID, MODELS, full_size
from tests.support.launches import META, note_launches
from tests.support.live_bytes import LiveBytes
from tests.support.meta_outputs import make_up_tokens
from tests.support.worst_traffic import drafting_peak, live_peak, profiled_peak
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import Ranks
from trifocal_shard.cache.page_pool import PAGE_SIZE
from trifocal_shard.startup import peak_memory
from trifocal_shard.startup.config import StartError

MIB = 1 << 20
PHOTO_1080P = 2040 * 4 * 4096 * 2  # bytes of Qwen3-VL-8B's embeddings
PHOTO_12_MEGAPIXELS = 11_750 * 4 * 4096 * 2


@pytest.mark.slow
@pytest.mark.parametrize("card", ["H100", "L4"])
@pytest.mark.parametrize("name", MODELS)
def test_the_profile_run_finds_the_live_peak_and_little_more(name, card):
    with full_size(name) as shard:
        call = shard.warmup_call(encoder_cache_bytes=0)  # which is reserved apart
        sizes, profiled = profiled_peak(shard, CARDS[card], call)
        live = live_peak(shard, call, sizes)
        assert live <= profiled <= 1.15 * live

        # A weaker profile run falls short. On a small card it would also give a larger cache, and so other traffic.
        for weaker in {"max_batch_rows": 256}, {"largest_image_shape": [1, 3584, 3584, 3]}:
            assert card != "H100" or profiled_peak(shard, CARDS[card], shard.warmup_call(**weaker))[1] < live


@pytest.mark.slow
def test_the_peak_holds_for_a_hybrid_with_experts(monkeypatch):
    """With small images and long chunks, the experts' results and the delta rule's scratch set the peak."""
    monkeypatch.setitem(MODELS, "hybrid", HYBRID)
    settings = {"encoder_cache_bytes": 0, "max_batch_rows": 16}
    settings |= {"largest_image_shape": [1, 512, 512, 3], "largest_video_shape": [2, 256, 256, 6]}
    with full_size("hybrid") as shard:
        call = shard.warmup_call(**settings, max_batch_prefill_tokens=16384)
        sizes, profiled = profiled_peak(shard, CARDS["L4"], call)
        _, with_short_chunks = profiled_peak(shard, CARDS["L4"], shard.warmup_call(**settings))
        assert with_short_chunks < live_peak(shard, call, sizes) <= profiled


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{"encoder_cache_bytes": 600 * MIB}, {"largest_image_shape": [1, 1024, 1024, 3]}])
def test_the_peak_holds_with_a_full_encoder_cache_and_where_a_video_is_the_largest(changes):
    with full_size("Qwen3-VL-8B") as shard:
        call = shard.warmup_call(**{"encoder_cache_bytes": 0, "max_batch_rows": 16} | changes)
        sizes, profiled = profiled_peak(shard, 28 << 30, call)
        assert live_peak(shard, call, sizes) <= profiled + sizes.encoder_cache_bytes


@pytest.mark.slow
def test_the_peak_holds_for_few_rows_with_long_drafts():
    """The made-up tokens are all the same, so every row drafts. With small images and chunks, that sets the peak."""
    load = peak_memory.Load(8, 16, [(1, 64, 64, 3)], max_request_tokens=999, image_room_tokens=16, logits_rows=128)
    with full_size("Qwen3-VL-8B") as shard:
        call = shard.warmup_call(max_batch_rows=8, max_draft_tokens=32)
        live = drafting_peak(shard, call, shard.size_caches(CARDS["L4"], call))
        without_drafts = peak_memory.measure_peak(shard.model, load)
        profiled = peak_memory.measure_peak(shard.model, load._replace(draft_tokens=32))
    assert without_drafts < live <= profiled


@pytest.fixture
def the_8b():
    with full_size("Qwen3-VL-8B") as shard:
        yield shard


def test_the_caches_follow_the_card(the_8b):
    call = the_8b.warmup_call(max_batch_rows=4)
    large = the_8b.size_caches(CARDS["H100"], call)
    small = the_8b.size_caches(CARDS["RTX 4090"], call)
    assert large.encoder_cache_bytes > 32 * PHOTO_1080P + PHOTO_12_MEGAPIXELS
    assert 128 * MIB <= small.encoder_cache_bytes < 300 * MIB
    assert (large.image_room_tokens, small.image_room_tokens) == (16384, 4096)
    assert (large.logits_rows, small.logits_rows) == (256, 128)

    # A size that is given is kept, and the default gives way to it.
    call.max_batch_total_tokens = (large.pages + 500) * PAGE_SIZE
    assert the_8b.size_caches(CARDS["H100"], call).pages == large.pages + 500
    call.encoder_cache_bytes = large.encoder_cache_bytes
    with pytest.raises(StartError, match="lower --max-batch-total-tokens; or lower --image-cache-mb"):
        the_8b.size_caches(CARDS["H100"], call)


def test_no_memory_is_kept_for_an_image_that_the_cache_could_not_admit(the_8b):
    sizes, peak = profiled_peak(the_8b, 21 << 30, the_8b.warmup_call(max_batch_rows=4))
    tokens = sizes.pages * PAGE_SIZE
    assert tokens < 16384

    def peak_for(cache_tokens):
        call = the_8b.warmup_call(max_batch_rows=4, max_batch_total_tokens=cache_tokens)
        return profiled_peak(the_8b, CARDS["RTX 4090"], call)[1]

    assert peak_for(tokens) <= peak <= 1.03 * peak_for(tokens) < peak_for(20_000)


def test_all_ranks_make_the_same_collectives_in_the_profile_run(qwen3, monkeypatch):
    note_launches(monkeypatch)
    make_up_tokens(monkeypatch)
    LiveBytes().stand_in_for_a_gpu(monkeypatch, CARDS["L4"])
    shapes = [(1, 320, 640, 3), (3, 128, 128, 6)]
    load = peak_memory.Load(
        rows=3, prompt_tokens=40, media_shapes=shapes, max_request_tokens=999, image_room_tokens=400, logits_rows=128
    )
    logs = []
    for rank in range(2):
        distributed.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=rank, world_size=2)
        try:
            model = ModelConfig(Checkpoint(qwen3), Ranks(rank, 2)).load(TritonKernels(META, torch.bfloat16))
            with CollectiveLog() as log:
                peak_memory.measure_peak(model, load)
            logs.append(log.collectives)
        finally:
            distributed.destroy_process_group()
    summed = [collective.tensors[0][0] for collective in logs[0] if collective.name == "allreduce_"]
    assert logs[0] == logs[1] and [shape[0] for shape in summed if len(shape) == 3] == [200, 48, 400]
