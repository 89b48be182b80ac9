"""The vision transformer that the families share. It can pause between any two ranges of rows."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from trifocal_kernels.operands import Activation, Linear, Norm, Rotation
from trifocal_models.budget import Budget
from trifocal_models.checkpoint import Checkpoint, CheckpointError
from trifocal_models.patches import PAGE_SIZE, Patches
from trifocal_models.weights import Weights

_ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "quick_gelu": Activation.QUICK_GELU,
}


@dataclass(frozen=True)
class VisionConfig:
    width: int
    mlp_size: int
    layers: int
    heads: int
    patch_size: int
    merge_size: int  # a token is this many patches high and wide
    activation_name: str

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def activation(self) -> Activation:
        if self.activation_name not in _ACTIVATIONS:
            raise CheckpointError(f"the vision tower's activation {self.activation_name!r} is not supported")
        return _ACTIVATIONS[self.activation_name]


@dataclass(frozen=True)
class VisionBlock:
    attention_norm: Norm
    qkv: Linear
    output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


class VisionTower(ABC):
    """A family sets the attributes below, and says how patches are embedded and rotated."""

    patch_embedding: Linear
    blocks: list[VisionBlock]
    merger_norm: Norm  # of each patch
    merger: list[Linear]  # from a token's patches, side by side, to its embedding

    def __init__(self, config: VisionConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        self.config, self.kernels = config, weights.kernels
        image = checkpoint.image_config
        self._rescale = image.get("rescale_factor", 1 / 255)
        self._mean, self._std = torch.tensor([image["image_mean"], image["image_std"]]).to(self.kernels.device)

    @abstractmethod
    def embed(self, pixels: Tensor, positions: Tensor) -> Tensor:
        """Normalised [patches, patch * patch * 3] pixels at [3, patches] positions, to [patches, width]."""

    def rotation(self, positions: Tensor) -> Rotation | None:
        return None

    def flops(self, shape: Sequence[int]) -> int:
        """The work to encode pixels of this shape, less the small parts before and after the blocks."""
        patches = self._patch_count(shape[1:])
        return shape[0] * patches * len(self.blocks) * (self.blocks[0].qkv.flops_per_row + self._mixing_flops(patches))

    def tokens(self, shape: Sequence[int]) -> int:
        return shape[0] * self._patch_count(shape[1:]) // self.config.merge_size**2

    def encode(self, images: list[Tensor], budget: Budget) -> Generator[None, None, list[Tensor]]:
        """Each image's [frames, height, width, 3] pixels to its [tokens, hidden] embeddings.

        Yields after each range of rows, having charged it to the budget.
        """
        config, outputs = self.config, []
        for frames in self._groups([frame for image in images for frame in image]):
            patches = Patches.cut(frames, config.patch_size, config.merge_size, self.kernels.device)
            x = yield from self._embed_patches(patches, budget)
            yield from self._run_blocks(x, patches, budget)
            outputs += yield from self._merge(x, budget)
        counts = [self.tokens(image.shape) for image in images]
        return [part.clone() for part in torch.cat(outputs).split(counts)]  # each is cached and freed on its own

    def _patch_count(self, frame_shape: Sequence[int]) -> int:
        return (frame_shape[0] // self.config.patch_size) * (frame_shape[1] // self.config.patch_size)

    def _mixing_flops(self, keys: int) -> int:
        block = self.blocks[0]
        return 4 * keys * self.config.width + sum(layer.flops_per_row for layer in (block.output, block.up, block.down))

    def _groups(self, frames: list[Tensor]) -> Iterator[list[Tensor]]:
        """Frames go through the tower together while that makes the kernels faster."""
        group: list[Tensor] = []
        for frame in frames:
            if group and sum(self._patch_count(each.shape) for each in [*group, frame]) > self.kernels.best_rows:
                yield group
                group = []
            group.append(frame)
        yield group

    def _embed_patches(self, patches: Patches, budget: Budget) -> Generator[None, None, Tensor]:
        parts = []
        for rows in budget.ranges(len(patches.pixels), self.patch_embedding.flops_per_row, self.kernels.best_rows):
            pixels = (patches.pixels[rows] * self._rescale - self._mean) / self._std
            parts.append(self.embed(pixels.flatten(1).to(self.kernels.activation_dtype), patches.positions[:, rows]))
            yield
        return _joined(parts)

    def _run_blocks(self, x: Tensor, patches: Patches, budget: Budget) -> Iterator[None]:
        kernels, config = self.kernels, self.config
        kv = kernels.new_cache(patches.pages, PAGE_SIZE, config.heads, config.head_dim, kernels.activation_dtype)
        sequences = cache(patches.sequences)
        mixing_flops = self._mixing_flops(int(patches.lengths.max()))
        for block in self.blocks:
            # Every key must be in the cache before the first query can attend.
            parts = []
            for rows in budget.ranges(len(x), block.qkv.flops_per_row, kernels.best_rows):
                parts.append(kernels.linear(x[rows], block.qkv, block.attention_norm))
                kernels.rotate_and_cache(parts[-1], self.rotation(patches.positions[:, rows]), kv, patches.slots[rows])
                yield
            qkv = _joined(parts)
            parts.clear()
            for rows in budget.ranges(len(x), mixing_flops, kernels.best_rows):
                mixed = kernels.attend(qkv[rows], kv, sequences(rows.start, rows.stop))
                kernels.linear(mixed, block.output, residual=x[rows])
                kernels.linear(kernels.linear(x[rows], block.up, block.mlp_norm), block.down, residual=x[rows])
                yield

    def _merge(self, x: Tensor, budget: Budget) -> Generator[None, None, list[Tensor]]:
        tokens = x.unflatten(0, (-1, self.config.merge_size**2))
        parts = []
        for rows in budget.ranges(
            len(tokens), sum(layer.flops_per_row for layer in self.merger), self.kernels.best_rows
        ):
            part = self.kernels.normalize(tokens[rows].flatten(0, 1), self.merger_norm).view(-1, self.merger[0].inputs)
            for layer in self.merger:
                part = self.kernels.linear(part, layer)
            parts.append(part)
            yield
        return parts


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
