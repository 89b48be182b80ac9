"""What the formats that pack their codes into int32 words have in common. A word's first slot is in its lowest bits."""

import torch
from torch import Tensor

from trifocal_kernels.quantization import unpack_nibbles
from trifocal_models.loading.checkpoint import CheckpointError
from trifocal_models.loading.tensors import TensorFiles

WORDS = (torch.int32,)


def word_count(slots: int, bits: int) -> int:
    return -(-slots * bits // 32)


def as_codes(words: Tensor, bits: int, columns: int) -> Tensor:
    """Return [outputs, words] of slots without a sign as a `QuantizedWeight`'s codes. 8 bits lose 128, to fit int8."""
    codes = words.flatten().view(torch.uint8).view(len(words), -1)[:, : -(-columns * bits // 8)]
    return codes if bits == 4 else (codes ^ 0x80).view(torch.int8)


def as_zeros(words: Tensor, bits: int, outputs: int) -> Tensor:
    """Return [groups, words] of slots without a sign as the [outputs, groups] zeros that go with `as_codes`."""
    zeros = as_codes(words, bits, outputs)
    return (unpack_nibbles(zeros)[:, :outputs].to(torch.int8) if bits == 4 else zeros).T


def read_scattered_groups(files: TensorFiles, name: str, inputs: int, group_size: int) -> Tensor | None:
    """Read each input's group, and return it unless the groups are runs of inputs."""
    if name not in files:
        return None
    groups = files.take(name, [inputs], (torch.int32, torch.int64)).long()
    runs = torch.arange(inputs) // group_size
    if files.is_meta or torch.equal(groups, runs) or (groups == -1).all():  # -1 is compressed-tensors' "unset"
        return None
    if groups.min() < 0 or groups.max() > runs[-1]:
        raise CheckpointError(f"{name} names a group that does not exist; there are {runs[-1] + 1}")
    return groups
