"""LoRA adapters in PEFT's format, written without the base's weights or PEFT, which a GPU machine may lack."""

import torch
from safetensors.torch import save_file

from tests.support.twins import weight_shapes, write_json


def write_random_adapter(folder, base, rank, deviation=0.05, has_tower=True):
    """Write an adapter for all linear layers in the decoder's layers, and perhaps in a Qwen tower's blocks."""
    generator = torch.Generator().manual_seed(rank)
    layers = {
        name.removesuffix(".weight"): shape
        for name, shape in weight_shapes(base).items()
        if len(shape) == 2 and ".mlp.gate." not in name and (".layers." in name or (has_tower and ".blocks." in name))
    }
    tensors = {}
    for layer, (outputs, inputs) in layers.items():
        for factor, shape in ("lora_A", (rank, inputs)), ("lora_B", (outputs, rank)):
            values = torch.randn(shape, generator=generator) * deviation
            tensors[f"base_model.model.{layer}.{factor}.weight"] = values.bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": list(layers)}
    write_json(folder, "adapter_config.json", settings)
    return folder
