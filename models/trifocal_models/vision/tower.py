"""The vision transformer (ViT) that the families share. It can pause between any two ranges of patches."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trifocal_kernels.operands import NO_ADAPTER, Activation, Norm, Rotation
from trifocal_kernels.patch_attention import PatchAttention, PatchSequences
from trifocal_models.layers.projection import Projection
from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError
from trifocal_models.loading.weights import Weights
from trifocal_models.vision.budget import FlopsBudget
from trifocal_models.vision.embeddings import EmbeddingWriter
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
    layers: Sequence[Projection]

    @property
    def flops_per_token(self) -> int:
        return sum(layer.flops_per_row for layer in self.layers)


@dataclass(frozen=True)
class VisionBlock:
    attention_norm: Norm
    qkv: Projection
    output: Projection
    mlp_norm: Norm
    up: Projection
    down: Projection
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

    patch_embedding: Projection
    blocks: list[VisionBlock]
    merger: Merger

    def __init__(self, config: VisionConfig, checkpoint: Checkpoint, weights: Weights) -> None:
        self.config = config
        self.kernels = weights.kernels
        self.adapters = weights.lora_modules.of_tower  # those that change it
        self._adapter = NO_ADAPTER  # an encoding with another works on a shallow copy of the tower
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

    def project(
        self, x: Tensor, projection: Projection, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Apply one of the tower's linear layers, with the adapter of the encoding in progress."""
        adapters = None
        if self._adapter != NO_ADAPTER and projection.lora is not None:
            adapters = torch.full([len(x)], self._adapter, dtype=torch.int32, device=x.device)
        return projection.forward(self.kernels, x, adapters, norm, residual)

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

    def tokens(self, shape: Sequence[int]) -> int:
        """Return how many embeddings pixels of this shape give."""
        frame_count, height, width, *_ = shape
        return frame_count * self.config.patch_config.frame_counts(height, width).tokens

    def encode(
        self, images: list[Tensor], budget: FlopsBudget, adapter: int = NO_ADAPTER
    ) -> Generator[None, None, list[Tensor]]:
        """Turn each image's [frames, height, width, channels] pixels into [tokens, *embedding_shape] embeddings.

        Yields after each range of patches, having charged it to the budget.
        """
        tower = copy.copy(self)
        tower._adapter = adapter if adapter in self.adapters else NO_ADAPTER
        frames = [frame for image in images for frame in image]
        # Each image has a tensor of its own, as each is cached and freed on its own.
        shapes = [(self.tokens(image.shape), *self.embedding_shape) for image in images]
        dtype = self.kernels.activation_dtype
        embeddings = [torch.empty(shape, dtype=dtype, device=self.kernels.device) for shape in shapes]
        writer = EmbeddingWriter(embeddings, self.embedding_shape.vectors)
        for group in self._groups([self.config.patch_config.frame_counts(*frame.shape[:2]) for frame in frames]):
            yield from tower._encode_frames(frames[group], writer, budget)
        return embeddings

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

    def _encode_frames(self, frames: list[Tensor], writer: EmbeddingWriter, budget: FlopsBudget) -> Iterator[None]:
        config = self.config
        x, patches = yield from self._embed_frames(frames, budget)  # x: [patches, width]
        divisions = [patches.frames, patches.windows]
        attention = self.kernels.new_patch_attention(divisions, config.heads, config.head_dim, VISION_PAGE_SIZE)
        vector = 0
        for block in self.blocks:
            yield from self._run_block(block, x, patches, attention, budget)
            if block.deepstack_merger:
                vector += 1
                yield from self._merge(block.deepstack_merger, x, patches, writer, vector, budget)
        yield from self._merge(self.merger, x, patches, writer, 0, budget)

    def _embed_frames(self, frames: list[Tensor], budget: FlopsBudget) -> Generator[None, None, tuple[Tensor, Patches]]:
        pixels, patches = patchify(frames, self.config.patch_config, self.kernels.device)
        x = None
        for rows in self._ranges(budget, len(pixels), self.patch_embedding.flops_per_row):
            x = _fill(x, len(pixels), rows, self._embed_rows(pixels, patches, rows))
            yield
        assert x is not None
        return x, patches

    def _run_block(
        self, block: VisionBlock, x: Tensor, patches: Patches, attention: PatchAttention, budget: FlopsBudget
    ) -> Iterator[None]:
        """Add the block's attention and then its MLP to `x`, in place."""
        sequences = patches.windows if block.is_windowed else patches.frames
        # Every key must be ready before the first query can attend.
        qkv = None
        for rows in self._ranges(budget, len(x), block.qkv.flops_per_row):
            qkv = _fill(qkv, len(x), rows, self._store_keys(block, x, patches.positions, attention, sequences, rows))
            yield
        assert qkv is not None
        keys = int(sequences.lengths.max())
        for rows in self._ranges(budget, len(x), self._flops_after_qkv(block, keys)):
            self.project(attention.attend(qkv, sequences, rows), block.output, residual=x[rows])
            self._add_mlp(block, x[rows])
            yield

    def _merge(
        self, merger: Merger, x: Tensor, patches: Patches, writer: EmbeddingWriter, vector: int, budget: FlopsBudget
    ) -> Iterator[None]:
        for rows in self._ranges(budget, len(patches.by_token), merger.flops_per_token):
            writer.append(vector, self._merge_tokens(merger, x, patches.by_token[rows]))
            yield

    # The work on one range is in functions of its own, so that a paused tower holds none of their temporaries.
    def _embed_rows(self, pixels: Tensor, patches: Patches, rows: slice) -> Tensor:
        normalized = (pixels[rows] * self._rescale - self._mean) / self._std
        normalized = normalized.to(self.kernels.activation_dtype).flatten(1).contiguous()
        return self.embed(normalized, patches.positions[:, rows], patches.grid_sizes[:, rows])

    def _store_keys(
        self,
        block: VisionBlock,
        x: Tensor,
        positions: Tensor,
        attention: PatchAttention,
        sequences: PatchSequences,
        rows: slice,
    ) -> Tensor:
        """Give the attention the qkv of the patches in `rows`, and return it: [rows, 3 * width]."""
        qkv = self.project(x[rows], block.qkv, block.attention_norm)
        for part, norm in zip(qkv.chunk(3, dim=1), block.qk_norms, strict=False):
            part.copy_(self.kernels.normalize(part.contiguous(), norm))
        attention.store(qkv, self.rotation(positions[:, rows]), sequences, rows)
        return qkv

    def _add_mlp(self, block: VisionBlock, x: Tensor) -> None:
        self.project(self.project(x, block.up, block.mlp_norm), block.down, residual=x)

    def _merge_tokens(self, merger: Merger, x: Tensor, by_token: Tensor) -> Tensor:  # [tokens, hidden]
        part = x[by_token]  # [tokens, patches_per_token, width]
        part = self.kernels.normalize(part.view(-1, len(merger.norm.weight)), merger.norm)
        for layer in merger.layers:
            part = self.project(part.view(-1, layer.inputs), layer)
        return part

    def _flops_after_qkv(self, block: VisionBlock, keys: int) -> int:
        """Return the work for one patch to attend to so many keys, and to pass through the rest of the block."""
        attention = 4 * keys * self.config.width
        return attention + block.output.flops_per_row + block.up.flops_per_row + block.down.flops_per_row

    def _ranges(self, budget: FlopsBudget, rows: int, flops_per_row: int) -> Iterator[slice]:
        # A few rows more than the kernels like, such as a class token, are better than a call for those alone.
        return budget.ranges(rows, flops_per_row, max_rows=self.kernels.best_rows * 9 // 8)


def _fill(whole: Tensor | None, row_count: int, rows: slice, part: Tensor) -> Tensor:
    """Put `part` into a tensor of `row_count` rows, which the first part makes. A part that is all is not copied."""
    if len(part) == row_count:
        return part
    if whole is None:
        whole = part.new_empty(row_count, part.shape[1])
    whole[rows] = part
    return whole
