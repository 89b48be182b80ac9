"""Estimates what a decode step costs from the model's sizes alone, since no decision in a shard may read a clock."""

from typing import NamedTuple

from trifocal_models.layers.decoder import Decoder

# The floating-point operations that take as long as reading a byte from memory.
_CPU_FLOPS_PER_BYTE = 5
_GPU_FLOPS_PER_BYTE = 100
# Drafted tokens in one step. On a CPU, more would keep a newcomer waiting; on a GPU, they would need more memory.
_CPU_STEP_DRAFTS = 48
MAX_STEP_DRAFTS = 128
MAX_DRAFTING_ROWS = 64  # in a step with more, following the answers costs the host more than drafts could gain


class StepCost(NamedTuple):
    """The parts of a step's time, in floating-point operations."""

    weights: float  # reading them, once a step
    token: float
    key_of_token: float  # for each key that a token attends to
    key_of_row: float  # for reading each of a row's keys, if its tokens share that
    max_drafts: int  # tokens in one step
    state: float = 0  # for reading and writing a row's recurrent state

    @classmethod
    def of(cls, decoder: Decoder) -> "StepCost":
        """All ranks must call this together. They get the same cost, and so draft alike."""
        device = decoder.kernels.device
        is_cpu = device.type == "cpu"
        byte = _CPU_FLOPS_PER_BYTE if is_cpu else _GPU_FLOPS_PER_BYTE
        # Quantised weights differ in size between ranks, where a group straddles two or the inputs have an order.
        routed_bytes = decoder.ranks.all_reduce_min(decoder.routed_bytes_per_token, device)
        step_bytes = decoder.ranks.all_reduce_min(decoder.bytes_read_per_step, device)
        experts = byte * routed_bytes  # at worst, no other token of the step has chosen them
        weights = byte * step_bytes - experts
        token = decoder.flops_per_token + decoder.flops_per_logit_row + experts
        reading_a_key = byte * decoder.cache_bytes_per_token
        state = 2 * byte * decoder.cache_bytes_per_state
        if is_cpu:
            return cls(weights, token, decoder.flops_per_key, reading_a_key, _CPU_STEP_DRAFTS, state)
        # In a CUDA graph each token is a row of its own, and reads all its keys.
        return cls(weights, token, reading_a_key, 0, MAX_STEP_DRAFTS, state)

    def of_token(self, keys: int) -> float:
        return self.token + self.key_of_token * keys

    def of_row(self, keys: int) -> float:
        """Return the cost of a row that brings only its newest token."""
        return self.of_token(keys) + self.key_of_row * keys + self.state
