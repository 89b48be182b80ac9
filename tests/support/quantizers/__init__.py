"""A module for each library that writes quantised checkpoints. Its `quantize` takes weights by their tensors' names."""

from dataclasses import dataclass, field


@dataclass
class Quantized:
    config: dict  # config.json's quantization_config
    tensors: dict = field(default_factory=dict)  # what the checkpoint stores for the quantised layers
    widened: dict = field(default_factory=dict)  # their weights in float32, from the library's own dequantiser

    def add(self, weight_name, tensors, widened):
        layer = weight_name.removesuffix(".weight")
        self.tensors |= {f"{layer}.{name}": tensor.clone() for name, tensor in tensors.items()}
        self.widened[weight_name] = widened
