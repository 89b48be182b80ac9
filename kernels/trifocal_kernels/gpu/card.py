"""What the kernels need to know of a GPU."""

from typing import NamedTuple

import torch


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int

    @property
    def is_ampere_or_later(self) -> bool:
        """Before Ampere, torch has no FlashAttention, and Triton does not use the tensor cores."""
        return self.capability >= 80


H100 = Card(capability=90, multiprocessors=132)


def find_card(device: torch.device) -> Card:
    """Describe a CUDA device. Any other, such as `meta`, stands in for an H100."""
    if device.type != "cuda":
        return H100
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)
