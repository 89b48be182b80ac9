"""The vision transformer (ViT) that the families share. It can pause between any two ranges of patches."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trifocal_kernels.operands import Activation, AttentionMetadata, KvCache, Linear, Norm, Rotation
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.loading.weights import Weights
from trifocal_models.vision.budget import Budget
from trifocal_models.vision.patches import VISION_PAGE_SIZE, FrameCounts, PatchConfig, Patches, patchify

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
    def merged_width(self) -> int:
        """Return the width of a token's patches, side by side."""
        return self.width * self.patch_config.patches_per_token

    @property
    def activation(self) -> Activation:
        if self.activation_name not in _ACTIVATIONS:
            raise CheckpointError(f"the vision tower's activation {self.activation_name!r} is not supported")
        return _ACTIVATIONS[self.activation_name]


@dataclass(frozen=True)
class Merger:
    """The projector, which turns a token's patches, side by side, into its embedding."""

    norm: Norm  # of each patch or of them all, as its width says
    layers: Sequence[Linear]

    @property
    def flops_per_token(self) -> int:
        return sum(layer.flops_per_row for layer in self.layers)


@dataclass(frozen=True)
class VisionBlock:
    attention_norm: Norm
    qkv: Linear
    output: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    is_windowed: bool = False
    qk_norms: tuple[Norm, ...] = ()  # of the queries and of the keys, each over all heads at once
    deepstack_merger: Merger | None = None  # makes DeepStack features of this block's output


class EmbeddingShape(NamedTuple):
    """The shape of one image token's embeddings."""

    vectors: int  # the decoder's input, and then the DeepStack features to add after each of its first layers
    hidden: int


class VisionTower(ABC):
    """Owns the vision encoder's weights, whole on each rank. An encoding in progress lives in its generator.

    A family sets the attributes below, and says how patches are embedded and rotated. On a CPU, an image's embeddings
    depend neither on where the work pauses nor on the images that it is encoded with.
    """

    patch_embedding: Linear
    blocks: list[VisionBlock]
    merger: Merger

    def __init__(self, config: VisionConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        self.config = config
        self.kernels = weights.kernels
        image_config = checkpoint.image_config
        self._rescale = 1.0
        if image_config.get("do_rescale", True):
            self._rescale = image_config.get("rescale_factor", 1 / 255)
        mean_and_std = [0.0, 1.0]
        if image_config.get("do_normalize", True):
            if image_config.get("image_mean") is None or image_config.get("image_std") is None:
                raise CheckpointError("the image processor's config lacks image_mean or image_std")
            mean_and_std = [image_config["image_mean"], image_config["image_std"]]
        self._mean, self._std = torch.tensor(mean_and_std).to(self.kernels.device)

    @abstractmethod
    def embed(self, pixels: Tensor, positions: Tensor, grid_sizes: Tensor) -> Tensor:
        """Embed normalised pixels of [patches, values in a patch] as [patches, width]. See `Patches` for the others."""

    def rotation(self, positions: Tensor) -> Rotation | None:
        """Return the rotary angles for the patches at [3, patches] positions, in a family that has them."""
        return None

    @property
    def embedding_shape(self) -> EmbeddingShape:
        deepstack_layers = sum(block.deepstack_merger is not None for block in self.blocks)
        return EmbeddingShape(1 + deepstack_layers, self.merger.layers[-1].outputs)

    def flops(self, shape: Sequence[int]) -> int:
        """Return what `encode` charges for one image with pixels of this shape."""
        return self.joint_flops([shape])

    def joint_flops(self, shapes: Sequence[Sequence[int]]) -> int:
        """Return exactly what `encode` charges for images with pixels of these shapes, given together."""
        frames: list[FrameCounts] = []
        for frame_count, height, width, *_ in shapes:
            frames += [self.config.patch_config.frame_counts(height, width)] * frame_count
        return sum(self._group_flops(frames[group]) for group in self._groups(frames))

    def flops_until_peak(self, shape: Sequence[int]) -> float:
        """Return what `encode` charges for one image until late in the second block. No later pause holds more."""
        frame_count, height, width, *_ = shape
        frames = [self.config.patch_config.frame_counts(height, width)] * frame_count
        first_group = frames[next(self._groups(frames))]
        block_flops = [self._block_flops(block, first_group) for block in self.blocks[:2]]
        return self._embedding_flops(first_group) + sum(block_flops) - block_flops[-1] / 10

    def tokens(self, shape: Sequence[int]) -> int:
        """Return how many embeddings pixels of this shape give."""
        frame_count, height, width, *_ = shape
        return frame_count * self.config.patch_config.frame_counts(height, width).tokens

    def encode(self, images: list[Tensor], budget: Budget) -> Generator[None, None, list[Tensor]]:
        """Turn each image's [frames, height, width, channels] pixels into [tokens, *embedding_shape] embeddings.

        Yields after each range of patches, having charged it to the budget.
        """
        frames = [frame for image in images for frame in image]
        outputs = []
        for group in self._groups([self.config.patch_config.frame_counts(*frame.shape[:2]) for frame in frames]):
            embeddings = yield from self._encode_frames(frames[group], budget)
            outputs.append(embeddings)
        counts = [self.tokens(image.shape) for image in images]
        return [part.clone() for part in torch.cat(outputs).split(counts)]  # each is cached and freed on its own

    def _groups(self, frames: list[FrameCounts]) -> Iterator[slice]:
        """Group frames to go through the tower together, as far as that makes the kernels faster."""
        start = 0
        rows = 0
        for index, frame in enumerate(frames):
            patches = frame.tokens * self.config.patch_config.patches_per_token
            if index > start and rows + patches > self.kernels.best_rows:
                yield slice(start, index)
                start = index
                rows = 0
            rows += patches
        if frames:
            yield slice(start, len(frames))

    def _group_flops(self, frames: list[FrameCounts]) -> int:
        """Return what `_encode_frames` charges."""
        for_blocks = sum(self._block_flops(block, frames) for block in self.blocks)
        for_merger = sum(frame.tokens for frame in frames) * self.merger.flops_per_token
        return self._embedding_flops(frames) + for_blocks + for_merger

    def _embedding_flops(self, frames: list[FrameCounts]) -> int:
        return sum(frame.patches for frame in frames) * self.patch_embedding.flops_per_row

    def _block_flops(self, block: VisionBlock, frames: list[FrameCounts]) -> int:
        """Return what one block charges. Every patch pays for attention over the group's longest sequence."""
        keys = max(frame.longest_window if block.is_windowed else frame.patches for frame in frames)
        per_patch = block.qkv.flops_per_row + self._flops_after_qkv(block, keys)
        per_token = block.deepstack_merger.flops_per_token if block.deepstack_merger else 0
        return sum(frame.patches * per_patch + frame.tokens * per_token for frame in frames)

    def _encode_frames(self, frames: list[Tensor], budget: Budget) -> Generator[None, None, Tensor]:
        kernels = self.kernels
        config = self.config
        patches = patchify(frames, config.patch_config, kernels.device)
        x = yield from self._embed_patches(patches, budget)  # [patches, width]
        pages = max(patches.frames.pages, patches.windows.pages)
        cache = kernels.new_cache(pages, VISION_PAGE_SIZE, config.heads, config.head_dim, kernels.activation_dtype)
        deepstack = []
        for block in self.blocks:
            yield from self._run_block(block, x, patches, cache, budget)
            if block.deepstack_merger:
                features = yield from self._merge(block.deepstack_merger, x, patches, budget)
                deepstack.append(features)
        embeddings = yield from self._merge(self.merger, x, patches, budget)
        return torch.stack([embeddings, *deepstack], dim=1)

    def _embed_patches(self, patches: Patches, budget: Budget) -> Generator[None, None, Tensor]:
        parts = []
        for rows in self._ranges(budget, len(patches.pixels), self.patch_embedding.flops_per_row):
            pixels = (patches.pixels[rows] * self._rescale - self._mean) / self._std
            pixels = pixels.to(self.kernels.activation_dtype).flatten(1).contiguous()
            parts.append(self.embed(pixels, patches.positions[:, rows], patches.grid_sizes[:, rows]))
            yield
        return _concatenate(parts)

    def _run_block(
        self, block: VisionBlock, x: Tensor, patches: Patches, cache: KvCache, budget: Budget
    ) -> Iterator[None]:
        """Add the block's attention and then its MLP to `x`, in place."""
        sequences = patches.windows if block.is_windowed else patches.frames
        # Every key must be in the cache before the first query can attend.
        parts = []
        for rows in self._ranges(budget, len(x), block.qkv.flops_per_row):
            positions = patches.positions[:, rows]
            parts.append(self._cache_keys(block, x[rows], positions, cache, sequences.slot_mapping[rows]))
            yield
        qkv = _concatenate(parts)
        parts.clear()
        keys = int(sequences.lengths.max())
        for rows in self._ranges(budget, len(x), self._flops_after_qkv(block, keys)):
            self._attend_and_mlp(block, x[rows], qkv[rows], cache, sequences.attention_metadata(rows))
            yield

    # The two halves of a block are functions of their own, so that a paused tower holds none of their temporaries.
    def _cache_keys(self, block: VisionBlock, x: Tensor, positions: Tensor, cache: KvCache, slots: Tensor) -> Tensor:
        """Store the keys and values of `x`, and return its qkv with the queries rotated: [rows, 3 * width]."""
        qkv = self.kernels.linear(x, block.qkv, block.attention_norm)
        for part, norm in zip(qkv.chunk(3, dim=1), block.qk_norms, strict=False):
            part.copy_(self.kernels.normalize(part.contiguous(), norm))
        self.kernels.rotate_and_cache(qkv, self.rotation(positions), cache, slots)
        return qkv

    def _attend_and_mlp(
        self, block: VisionBlock, x: Tensor, qkv: Tensor, cache: KvCache, metadata: AttentionMetadata
    ) -> None:
        kernels = self.kernels
        kernels.linear(kernels.attend(qkv, cache, metadata), block.output, residual=x)
        kernels.linear(kernels.linear(x, block.up, block.mlp_norm), block.down, residual=x)

    def _merge(self, merger: Merger, x: Tensor, patches: Patches, budget: Budget) -> Generator[None, None, Tensor]:
        parts = []
        for rows in self._ranges(budget, len(patches.by_token), merger.flops_per_token):
            part = x[patches.by_token[rows]]  # [tokens, patches_per_token, width]
            part = self.kernels.normalize(part.view(-1, len(merger.norm.weight)), merger.norm)
            for layer in merger.layers:
                part = self.kernels.linear(part.view(-1, layer.inputs), layer)
            parts.append(part)
            yield
        return _concatenate(parts)

    def _flops_after_qkv(self, block: VisionBlock, keys: int) -> int:
        """Return the work for one patch to attend to so many keys, and to pass through the rest of the block."""
        attention = 4 * keys * self.config.width
        return attention + block.output.flops_per_row + block.up.flops_per_row + block.down.flops_per_row

    def _ranges(self, budget: Budget, rows: int, flops_per_row: int) -> Iterator[slice]:
        # A few rows more than the kernels like, such as a class token, are better than a call for those alone.
        return budget.ranges(rows, flops_per_row, max_rows=self.kernels.best_rows * 9 // 8)


def _concatenate(parts: list[Tensor]) -> Tensor:
    """Concatenate tensors, without the copy that `torch.cat` makes of a single one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)
