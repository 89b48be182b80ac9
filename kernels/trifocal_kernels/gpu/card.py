"""What the kernels need to know of a GPU."""

from typing import NamedTuple

import torch


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int

    def has_flash_attention(self, dtype: torch.dtype) -> bool:
        return self.capability >= 80 and dtype != torch.float32

    def has_triton_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Say whether `tl.dot` uses them. Triton has dropped a T4's, and they would round float32 to TF32."""
        return self.capability >= 80 and dtype != torch.float32


H100 = Card(capability=90, multiprocessors=132)


def find_card(device: torch.device) -> Card:
    """Describe a CUDA device. Any other, such as `meta`, stands in for an H100."""
    if device.type != "cuda":
        return H100
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)
