"""The vision transformer that the families share. It can pause between any two ranges of rows."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trifocal_kernels.operands import Activation, KvCache, Linear, Norm, Rotation
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.loading.weights import Weights
from trifocal_models.vision.budget import Budget
from trifocal_models.vision.patches import PAGE_SIZE, PatchConfig, Patches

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
    activation_name: str
    patch_config: PatchConfig

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def activation(self) -> Activation:
        if self.activation_name not in _ACTIVATIONS:
            raise CheckpointError(f"the vision tower's activation {self.activation_name!r} is not supported")
        return _ACTIVATIONS[self.activation_name]


@dataclass(frozen=True)
class Merger:
    """From a token's patches, side by side, to its embedding."""

    norm: Norm  # of each patch or of them all, as its width says
    layers: list[Linear]


@dataclass(frozen=True)
class VisionBlock:
    attention_norm: Norm
    qkv: Linear
    output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    is_windowed: bool = False
    query_key_norms: tuple[Norm, ...] = ()  # each over all heads at once
    tap: Merger | None = None  # makes a further level of the embeddings from this block's output


class VisionTower(ABC):
    """A family sets the attributes below, and says how patches are embedded and rotated."""

    patch_embedding: Linear
    blocks: list[VisionBlock]
    merger: Merger

    def __init__(self, config: VisionConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        self.config, self.kernels = config, weights.kernels
        image = checkpoint.image_config
        self._rescale = image.get("rescale_factor", 1 / 255) if image.get("do_rescale", True) else 1.0
        moments = [image.get("image_mean"), image.get("image_std")] if image.get("do_normalize", True) else [0.0, 1.0]
        if None in moments:
            raise CheckpointError("the image processor's config lacks image_mean or image_std")
        self._mean, self._std = torch.tensor(moments).to(self.kernels.device)

    @abstractmethod
    def embed(self, pixels: Tensor, positions: Tensor, grids: Tensor) -> Tensor:
        """Normalised [patches, depth * patch * patch * 3] pixels to [patches, width]. See `Patches` for the others."""

    def rotation(self, positions: Tensor) -> Rotation | None:
        return None

    @property
    def embedding_shape(self) -> tuple[int, int]:
        """Of a token: levels, hidden. The first level is the decoder's input, and each other is added after a layer."""
        return 1 + sum(block.tap is not None for block in self.blocks), self.merger.layers[-1].outputs

    def flops(self, shape: Sequence[int]) -> int:
        """The work to encode pixels of this shape, less the small parts before and after the blocks."""
        patch_config = self.config.patch_config
        patches = patch_config.patch_count(*shape[1:3])
        window = min(patches, (patch_config.window_size * patch_config.merge_size) ** 2)
        per_row = (b.qkv.flops_per_row + self._mixing_flops(window if b.is_windowed else patches) for b in self.blocks)
        return shape[0] * patches * sum(per_row)

    def tokens(self, shape: Sequence[int]) -> int:
        return shape[0] * self.config.patch_config.patch_count(*shape[1:3]) // self.config.patch_config.merge_size**2

    def encode(self, images: list[Tensor], budget: Budget) -> Generator[None, None, list[Tensor]]:
        """Each image's [frames, height, width, channels] pixels to its [tokens, levels, hidden] embeddings.

        Yields after each range of rows, having charged it to the budget.
        """
        kernels, config, outputs = self.kernels, self.config, []
        for frames in self._groups([frame for image in images for frame in image]):
            patches = Patches.of(frames, config.patch_config, kernels.device)
            x = yield from self._embed_patches(patches, budget)
            pages = max(patches.frames.pages, patches.windows.pages)
            kv = kernels.new_cache(pages, PAGE_SIZE, config.heads, config.head_dim, kernels.activation_dtype)
            levels = []
            for block in self.blocks:
                yield from self._run_block(block, x, patches, kv, budget)
                if block.tap:
                    levels.append((yield from self._merge(block.tap, x, patches, budget)))
            outputs.append(torch.stack([(yield from self._merge(self.merger, x, patches, budget)), *levels], dim=1))
        counts = [self.tokens(image.shape) for image in images]
        return [part.clone() for part in torch.cat(outputs).split(counts)]  # each is cached and freed on its own

    def _mixing_flops(self, keys: int) -> int:
        block = self.blocks[0]
        return (
            4 * keys * self.config.width
            + block.output.flops_per_row
            + block.up.flops_per_row
            + block.down.flops_per_row
        )

    def _groups(self, frames: list[Tensor]) -> Iterator[list[Tensor]]:
        """Frames go through the tower together while that makes the kernels faster."""
        group: list[Tensor] = []
        rows = 0
        for frame in frames:
            patches = self.config.patch_config.patch_count(*frame.shape[:2])
            if group and rows + patches > self.kernels.best_rows:
                yield group
                group, rows = [], 0
            group.append(frame)
            rows += patches
        yield group

    def _ranges(self, budget: Budget, rows: int, flops_per_row: int) -> Iterator[slice]:
        """A few rows more than the kernels like, such as a class token, are better than a call for those alone."""
        return budget.ranges(rows, flops_per_row, self.kernels.best_rows * 9 // 8)

    def _embed_patches(self, patches: Patches, budget: Budget) -> Generator[None, None, Tensor]:
        parts = []
        for rows in self._ranges(budget, len(patches.pixels), self.patch_embedding.flops_per_row):
            pixels = ((patches.pixels[rows] * self._rescale - self._mean) / self._std).to(self.kernels.activation_dtype)
            parts.append(self.embed(pixels.flatten(1).contiguous(), patches.positions[:, rows], patches.grids[:, rows]))
            yield
        return _joined(parts)

    def _run_block(
        self, block: VisionBlock, x: Tensor, patches: Patches, kv: KvCache, budget: Budget
    ) -> Iterator[None]:
        kernels, layout = self.kernels, patches.windows if block.is_windowed else patches.frames
        # Every key must be in the cache before the first query can attend.
        parts = []
        for rows in self._ranges(budget, len(x), block.qkv.flops_per_row):
            parts.append(kernels.linear(x[rows], block.qkv, block.attention_norm))
            for third, norm in zip(parts[-1].chunk(3, dim=1), block.query_key_norms, strict=False):
                third.copy_(kernels.normalize(third.contiguous(), norm))
            kernels.rotate_and_cache(parts[-1], self.rotation(patches.positions[:, rows]), kv, layout.slots[rows])
            yield
        qkv = _joined(parts)
        parts.clear()
        for rows in self._ranges(budget, len(x), self._mixing_flops(int(layout.lengths.max()))):
            kernels.linear(kernels.attend(qkv[rows], kv, layout.sequences(rows)), block.output, residual=x[rows])
            kernels.linear(kernels.linear(x[rows], block.up, block.mlp_norm), block.down, residual=x[rows])
            yield

    def _merge(self, merger: Merger, x: Tensor, patches: Patches, budget: Budget) -> Generator[None, None, Tensor]:
        parts = []
        for rows in self._ranges(budget, len(patches.by_token), sum(layer.flops_per_row for layer in merger.layers)):
            part = self.kernels.normalize(x[patches.by_token[rows]].view(-1, len(merger.norm.weight)), merger.norm)
            for layer in merger.layers:
                part = self.kernels.linear(part.view(-1, layer.inputs), layer)
            parts.append(part)
            yield
        return _joined(parts)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
