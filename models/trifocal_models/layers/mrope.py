"""M-RoPE: rotary position embeddings in which each frequency follows one of a token's three positions.

The positions are time, height and width. Text has three equal ones, so a model with plain RoPE is the case in which
every frequency follows the first. A family's `Processor` gives an image's positions, and `Kernels.rotate_and_cache`
applies the angles.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trifocal_kernels.operands import Rotation
from trifocal_models.loading.checkpoint import CheckpointError, Json


@dataclass(frozen=True)
class MRope:
    frequencies: Tensor  # [pairs], float32: one for each pair of a head's dimensions that turns
    axes: Tensor  # [pairs], int32: the row of the positions that each frequency follows

    def to(self, device: torch.device) -> "MRope":
        return MRope(self.frequencies.to(device), self.axes.to(device))

    def rotation(self, positions: Tensor) -> Rotation:  # [3, tokens]
        return Rotation(positions, self.frequencies, self.axes)


def read_mrope(text_config: Json, head_dim: int) -> MRope:
    """Read a decoder's rotary settings, which older configs call `rope_scaling` and newer ones `rope_parameters`."""
    rope = {"rope_theta": text_config["rope_theta"]}
    rope |= text_config.get("rope_scaling", {})
    rope |= text_config.get("rope_parameters", {})
    settings = text_config | rope
    dimensions = int(head_dim * (settings.get("partial_rotary_factor") or 1))
    frequencies = _scaled(rotary_frequencies(rope["rope_theta"], dimensions), rope)
    axes = _axes(settings, dimensions // 2)
    return MRope(frequencies, torch.tensor(axes, dtype=torch.int32))


def rotary_frequencies(theta: float, dimensions: int) -> Tensor:  # [dimensions / 2]
    return 1.0 / theta ** (torch.arange(0, dimensions, 2, dtype=torch.float32) / dimensions)


def _axes(rope: Json, count: int) -> list[int]:
    sections = rope.get("mrope_section") or [count]  # how many frequencies follow each axis
    if sum(sections) != count:
        raise CheckpointError(
            f"mrope_section {sections} does not add up to half of the {2 * count} dimensions that turn"
        )
    if not rope.get("mrope_interleaved"):
        return [axis for axis, length in enumerate(sections) for _ in range(length)]
    # Time, height and width take turns. Time, which is axis 0, also gets the turns that the others have no use for.
    axes = []
    for index in range(count):
        turn, axis = divmod(index, 3)
        axes.append(axis if turn < sections[axis] else 0)
    return axes


def _scaled(frequencies: Tensor, rope: Json) -> Tensor:
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default" | "mrope" | "dynamic":  # the last changes nothing within the context
            return frequencies
        case "llama3":  # slows the frequencies that turn only a few times in the original context
            turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
            kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
            return torch.lerp(frequencies / rope["factor"], frequencies, kept.clamp(0, 1))
        case other:
            raise CheckpointError(f"the rotary scaling {other!r} is not supported")
