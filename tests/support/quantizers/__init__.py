"""A module for each library that writes quantised checkpoints. Its `quantize` takes weights by their tensors' names."""

from dataclasses import dataclass, field
from zlib import crc32

import torch


@dataclass
class Quantized:
    config: dict  # config.json's quantization_config
    tensors: dict = field(default_factory=dict)  # what the checkpoint stores for the quantised layers
    widened: dict = field(default_factory=dict)  # their weights in float32, from the library's own dequantiser

    def add(self, weight_name, tensors, widened):
        layer = weight_name.removesuffix(".weight")
        self.tensors |= {f"{layer}.{name}": tensor.clone() for name, tensor in tensors.items()}
        self.widened[weight_name] = widened


def activation_order(layer, inputs):
    """Return a made-up order of a layer's inputs by their size.

    Calibration gives the same one to layers that read the same inputs. Here v_proj has its own all the same, so that
    fused layers of both kinds are tested.
    """
    first_reader = layer.replace("k_proj", "q_proj").replace("up_proj", "gate_proj")
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(crc32(first_reader.encode())))
