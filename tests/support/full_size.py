"""Real models at their full sizes on the `meta` device, and shards for them on GPUs that are not there."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from bench.gpu_model import QWEN3_VL_8B
from tests.support.launches import META, note_launches
from tests.support.live_bytes import LiveBytes
from tests.support.meta_outputs import make_up_tokens
from trifocal_kernels.gpu.backend import TritonKernels
from trifocal_models.families import family_module
from trifocal_models.loading.checkpoint import Checkpoint
from trifocal_models.model import Model, ModelConfig
from trifocal_models.processor import Processor
from trifocal_proto import generate_pb2 as pb
from trifocal_router.options import Options
from trifocal_shard.startup.cache_size import CacheSizes, size_caches
from trifocal_shard.startup.config import ShardConfig
from trifocal_shard.startup.fit import Fit

CARDS = {"H100": 81_559 << 20, "RTX 4090": 24_564 << 20, "L4": 23_034 << 20}  # bytes, as nvidia-smi lists them
_COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "merge_size": 2, "temporal_patch_size": 2}
MODELS = {
    "Qwen3-VL-8B": {
        "config.json": {
            "model_type": "qwen3_vl",
            "tie_word_embeddings": False,
            "text_config": QWEN3_VL_8B.text_config(),
            "vision_config": QWEN3_VL_8B.vision_config(),
        },
        "preprocessor_config.json": _COLOURS | {"patch_size": 16, "min_pixels": 65536, "max_pixels": 16_777_216},
        "video_preprocessor_config.json": {"size": {"shortest_edge": 4096, "longest_edge": 25_165_824}},
    },
    "Qwen2.5-VL-7B": {
        "config.json": {
            "model_type": "qwen2_5_vl",
            "tie_word_embeddings": False,
            "hidden_size": 3584,
            "intermediate_size": 18944,
            "num_hidden_layers": 28,
            "num_attention_heads": 28,
            "num_key_value_heads": 4,
            "vocab_size": 152064,
            "max_position_embeddings": 128000,
            "vision_config": {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584},
        },
        "preprocessor_config.json": _COLOURS | {"patch_size": 14, "min_pixels": 3136, "max_pixels": 12_845_056},
    },
}
# Qwen3.5-35B-A3B with 8 of its 40 layers, which have the same peak, and fit a small card.
HYBRID = {
    "config.json": {
        "model_type": "qwen3_5_moe",
        "tie_word_embeddings": False,
        "text_config": {
            "hidden_size": 2048,
            "num_hidden_layers": 8,
            "layer_types": 2 * (3 * ["linear_attention"] + ["full_attention"]),
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
            "vocab_size": 248320,
            "max_position_embeddings": 262144,
            "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
        },
        "vision_config": QWEN3_VL_8B.vision_config() | {"out_hidden_size": 2048, "deepstack_visual_indexes": []},
    },
    "preprocessor_config.json": MODELS["Qwen3-VL-8B"]["preprocessor_config.json"],
    "video_preprocessor_config.json": MODELS["Qwen3-VL-8B"]["video_preprocessor_config.json"],
}


def write_without_weights(folder, name):
    """Write a model's configs, and the index that names its weights."""
    for file, content in MODELS[name].items():
        (folder / file).write_text(json.dumps(content))
    with torch.device("meta"):
        names = dict(AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder)).named_parameters())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(names, "absent")}))
    return folder


class FullSize(NamedTuple):
    checkpoint: Checkpoint
    model: Model
    processor: Processor
    live: LiveBytes
    monkeypatch: pytest.MonkeyPatch

    def warmup_call(self, **changes):
        """Return a GPU's default settings."""
        options = Options()
        defaults = {
            "max_batch_prefill_tokens": options.max_batch_prefill_tokens,
            "max_batch_rows": options.row_limit("cuda"),
            "cuda_memory_fraction": options.cuda_memory_fraction,
            "decode_graphs": True,
            "overlap_scheduling": True,
            "largest_image_shape": self.processor.largest_image_shape(),
            "largest_video_shape": self.processor.largest_video_shape(options.video_token_limit("cuda")),
        }
        return pb.WarmupCall(**defaults | changes)

    def size_caches(self, card_bytes, call) -> CacheSizes:
        """Run the profile run on a card of this size."""
        self.live.stand_in_for_a_gpu(self.monkeypatch, card_bytes)
        fit = Fit(ShardConfig(self.checkpoint, "cuda", "auto"), call, torch.bfloat16, self.live.now)
        return size_caches(self.model, fit, call.max_total_tokens or self.model.decoder.config.context_length)


@contextmanager
def full_size(name):
    """Load a model of `MODELS` with the GPU's kernels, whose launches are skipped, and count live bytes meanwhile."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as monkeypatch:
        checkpoint = Checkpoint(write_without_weights(Path(folder), name))
        note_launches(monkeypatch)
        make_up_tokens(monkeypatch)
        processor = family_module(checkpoint, "processor").Processor(checkpoint, lambda text: [0], None, on_cpu=False)
        with LiveBytes() as live:
            model = ModelConfig(checkpoint).load(TritonKernels(META, torch.bfloat16))
            yield FullSize(checkpoint, model, processor, live, monkeypatch)
