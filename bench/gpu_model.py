"""The GPU benchmark's model: Qwen3-VL with random weights, and the least work that serving it takes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DEFAULT_SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}  # as in the real generation_config.json
_IMAGE_SETTINGS = {"min_pixels": 256**2, "max_pixels": 4096**2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_PATCH_SIZE = 16
_PATCH_VALUES = 2 * _PATCH_SIZE**2 * 3  # an image counts as two frames
_PATCHES_PER_TOKEN = 4
_DEVIATION = 0.02
_BYTES_PER_WEIGHT = {None: (2, 2), "int8": (1, 1), "int4": (0.5, 1)}  # in the layers and in the head, without scales
_FILE_BYTES = 256 << 20  # which bounds the memory that writing takes
_WRITERS = 8  # files at once. Most of the time goes to the faults of new pages, which are slow in a virtual machine.


@dataclass(frozen=True)
class Architecture:
    """A model's sizes. The counts come from these alone, so no padding or repeated work in the server adds to them."""

    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mrope_section: tuple[int, int, int]
    vocabulary: int  # rows of the head
    words: int  # tokens of the tokenizer, less the special ones
    tower_width: int
    tower_mlp: int
    tower_layers: int
    tower_heads: int
    deepstack_layers: tuple[int, ...]

    @property
    def layer_weights(self) -> int:
        """The weights of the matrices in all of the decoder's layers."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.layers * self.hidden * (attention + 3 * self.mlp)

    @property
    def head_weights(self) -> int:
        return self.hidden * self.vocabulary

    @property
    def cache_bytes_per_token(self) -> int:
        return 2 * 2 * self.layers * self.kv_heads * self.head_dim  # a key and a value, in 16 bits

    def decode_bytes(self, steps: int, keys: int, quantize: str | None = None) -> float:
        """Return what decode steps must read: the weights once each, and the keys and values that rows attend to."""
        layer_bytes, head_bytes = _BYTES_PER_WEIGHT[quantize]
        weights = self.layer_weights * layer_bytes + self.head_weights * head_bytes
        return steps * weights + keys * self.cache_bytes_per_token

    def prompt_flops(self, tokens: int) -> int:
        """Return the decoder's operations for a prompt. A token attends only to itself and to those before it."""
        keys = tokens * (tokens + 1) // 2
        attention = 4 * keys * self.layers * self.heads * self.head_dim
        return 2 * tokens * self.layer_weights + attention + 2 * self.head_weights

    def tower_flops(self, height: int, width: int) -> int:
        """Return the tower's operations for an image that has been resized to so many pixels."""
        patches = (height // _PATCH_SIZE) * (width // _PATCH_SIZE)
        embedding = 2 * _PATCH_VALUES * self.tower_width
        products = 2 * self.tower_width * (4 * self.tower_width + 2 * self.tower_mlp)
        attention = 4 * patches * self.tower_width
        merged_width = _PATCHES_PER_TOKEN * self.tower_width
        mergers = (1 + len(self.deepstack_layers)) * 2 * merged_width * (merged_width + self.hidden)
        per_patch = embedding + self.tower_layers * (products + attention)
        return patches * per_patch + patches // _PATCHES_PER_TOKEN * mergers

    def text_config(self) -> dict[str, Any]:
        return {
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 262_144,
            "rms_norm_eps": 1e-6,
            "rope_theta": 5e6,
            "rope_scaling": {"rope_type": "default", "mrope_section": self.mrope_section, "mrope_interleaved": True},
        }

    def vision_config(self) -> dict[str, Any]:
        return {
            "hidden_size": self.tower_width,
            "intermediate_size": self.tower_mlp,
            "depth": self.tower_layers,
            "num_heads": self.tower_heads,
            "deepstack_visual_indexes": self.deepstack_layers,
            "out_hidden_size": self.hidden,
            "patch_size": _PATCH_SIZE,
            "num_position_embeddings": 2304,
        }


QWEN3_VL_8B = Architecture(
    hidden=4096,
    mlp=12288,
    layers=36,
    heads=32,
    kv_heads=8,
    head_dim=128,
    mrope_section=(24, 20, 20),
    vocabulary=151_936,
    words=151_643,
    tower_width=1152,
    tower_mlp=4304,
    tower_layers=27,
    tower_heads=16,
    deepstack_layers=(8, 16, 24),
)
TOY_MODEL = Architecture(
    hidden=96,
    mlp=136,
    layers=2,
    heads=4,
    kv_heads=2,
    head_dim=32,
    mrope_section=(6, 5, 5),
    vocabulary=1024,
    words=1000,
    tower_width=80,
    tower_mlp=100,
    tower_layers=2,
    tower_heads=2,
    deepstack_layers=(0,),
)


def write_all_but_weights(folder: Path, model: Architecture) -> dict[str, dict[str, Any]]:
    """Write the settings, the tokenizer and the index. Return the shapes of the weights in each file of the index."""
    from tests.support import twins  # here, since it imports torch and transformers

    twins.write_qwen3_vl_settings(folder, model.text_config(), model.vision_config(), _IMAGE_SETTINGS, model.words)
    files: dict[str, dict[str, Any]] = {}
    total_bytes = 0
    for name, shape in twins.weight_shapes(folder).items():
        files.setdefault(f"model-{total_bytes // _FILE_BYTES}.safetensors", {})[name] = shape
        total_bytes += 2 * shape.numel()
    index = {name: file for file, shapes in files.items() for name in shapes}
    twins.write_json(folder, "model.safetensors.index.json", {"metadata": {}, "weight_map": index})
    return files


def write_model(folder: Path, model: Architecture, device: str) -> None:
    """Write a whole checkpoint. The device draws the weights: a CPU would take a minute over the real size."""
    import torch
    from safetensors.torch import save_file

    from tests.support.twins import random_weight

    def write_file(seed: int, file: str, shapes: dict[str, Any]) -> None:
        generator = torch.Generator(device).manual_seed(seed)
        weights = {name: random_weight(name, shape, _DEVIATION, generator).cpu() for name, shape in shapes.items()}
        save_file(weights, folder / file, {"format": "pt"})

    files = write_all_but_weights(folder, model)
    with ThreadPoolExecutor(_WRITERS) as writers:
        list(writers.map(write_file, range(len(files)), files.keys(), files.values()))
