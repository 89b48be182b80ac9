"""The definition of `Kernels.gated_delta` in plain torch, token by token, as in "Gated Delta Networks"."""

import torch
from torch import Tensor
from torch.nn import functional

from trifocal_kernels.operands import NO_STATE, DeltaRule, DeltaShape, StateCache, StateMetadata

L2_EPSILON = 1e-6  # under the root of a query's or a key's length


def gated_delta_rule(x: Tensor, rule: DeltaRule, cache: StateCache, metadata: StateMetadata) -> Tensor:
    shape = rule.shape
    widths = [shape.channels, shape.output_width, shape.value_heads, shape.value_heads]
    unmixed, gate, strength, step = x.float().split(widths, dim=1)
    strength = strength.sigmoid()
    decay = torch.exp(-rule.decay_rates * functional.softplus(step + rule.step_biases))

    starts = metadata.query_starts.tolist()
    draft_starts = metadata.draft_starts.tolist()
    destinations = metadata.destinations.tolist()
    snapshots = metadata.snapshot_mapping.tolist()
    outputs = torch.empty(len(x), shape.value_heads, shape.value_dim, device=x.device)
    for sequence, source in enumerate(metadata.sources.tolist()):
        stop = starts[sequence + 1]
        drafts = slice(draft_starts[sequence], draft_starts[sequence + 1])
        first_draft = stop - (drafts.stop - drafts.start)
        cache.draft_inputs[drafts] = x[first_draft:stop]
        matrix, history = _load(cache, source)
        for token in range(starts[sequence], stop):
            window = torch.cat([history, unmixed[token, None]])  # [taps, channels]
            history = window[1:]
            query, key, value = _heads(functional.silu((window * rule.convolution).sum(0)), shape)

            # The state is a map from keys to values. It fades, and is then corrected towards this key's value.
            matrix = matrix * decay[token, :, None, None]
            correction = (value - _read(matrix, key)) * strength[token, :, None]
            matrix = matrix + key[:, :, None] * correction[:, None, :]
            outputs[token] = _read(matrix, query)

            _store(cache, snapshots[token], matrix, history)
            if token + 1 == first_draft:
                _store(cache, destinations[sequence], matrix, history)

    normed = functional.rms_norm(outputs, [shape.value_dim], rule.norm.weight, rule.norm.epsilon)
    return (normed.flatten(1) * functional.silu(gate)).to(x.dtype)


def _heads(mixed: Tensor, shape: DeltaShape) -> tuple[Tensor, Tensor, Tensor]:
    """Split one token's [channels] into a query, a key and a value for each value head."""
    queries_and_keys = mixed[: -shape.output_width].view(2, shape.key_heads, shape.key_dim)
    inverse_lengths = torch.rsqrt(queries_and_keys.square().sum(-1, keepdim=True) + L2_EPSILON)
    query, key = (queries_and_keys * inverse_lengths).repeat_interleave(shape.value_heads // shape.key_heads, dim=1)
    value = mixed[-shape.output_width :].view(shape.value_heads, shape.value_dim)
    return query * shape.key_dim**-0.5, key, value


def _read(matrix: Tensor, vector: Tensor) -> Tensor:  # [heads, key_dim, value_dim] at [heads, key_dim]
    return (matrix * vector[:, :, None]).sum(1)


def _load(cache: StateCache, state: int) -> tuple[Tensor, Tensor]:
    if state == NO_STATE:
        return torch.zeros_like(cache.matrices[0]), torch.zeros_like(cache.history[0])
    return cache.matrices[state], cache.history[state]


def _store(cache: StateCache, state: int, matrix: Tensor, history: Tensor) -> None:
    if state != NO_STATE:
        cache.matrices[state] = matrix
        cache.history[state] = history
