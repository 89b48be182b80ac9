"""The sampler's output."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trifocal_proto import generate_pb2 as pb

_IDS = 0
_LOGPROBS = 1
_CHOSEN = 0  # the column before those of the likeliest tokens


@dataclass(frozen=True)
class SamplerOutput:
    """For each sample, the chosen token and the likeliest ones, with their log-probabilities.

    All stand in one float32 tensor, so that one broadcast and one copy to the host carry them. Where a sample has
    fewer of the likeliest tokens than another, the rest is minus infinity.
    """

    packed: Tensor  # [samples, ids and log-probabilities, 1 + likeliest]

    @classmethod
    def empty(cls, device: torch.device) -> "SamplerOutput":
        return cls(torch.empty(0, 2, 1, device=device))

    @classmethod
    def of_chosen(cls, token_ids: Tensor, logprobs: Tensor, likeliest: int) -> "SamplerOutput":
        """Score [samples] tokens under [samples, vocabulary] log-probabilities, and leave room for the likeliest."""
        chosen = token_ids[:, None]
        packed = torch.stack([chosen.float(), logprobs.gather(-1, chosen)], dim=1)
        return cls(functional.pad(packed, (0, likeliest), value=-math.inf) if likeliest else packed)

    @classmethod
    def of_given(cls, token_ids: Tensor, logprobs: Tensor, likeliest: int) -> "SamplerOutput":
        """Score tokens that were given and not chosen, each with as many of the likeliest."""
        output = cls.of_chosen(token_ids, logprobs, likeliest)
        if likeliest:
            top = logprobs.topk(likeliest)
            output.set_likeliest(slice(None), top.indices, top.values)
        return output

    @classmethod
    def concatenate(cls, outputs: list["SamplerOutput"]) -> "SamplerOutput":
        if len(outputs) == 1:
            return outputs[0]
        parts = [output.packed for output in outputs]
        width = max(part.shape[-1] for part in parts)
        return cls(torch.cat([functional.pad(part, (0, width - part.shape[-1]), value=-math.inf) for part in parts]))

    @property
    def token_ids(self) -> Tensor:  # [samples], int64
        return self.packed[:, _IDS, _CHOSEN].to(torch.int64)

    def set_likeliest(self, samples: Tensor | slice, token_ids: Tensor, logprobs: Tensor) -> None:  # both [samples, k]
        self.packed[samples, :, 1 : 1 + token_ids.shape[1]] = torch.stack([token_ids.float(), logprobs], dim=1)

    def as_bytes(self) -> tuple[bytes, bytes]:
        """Read an output that is on the host: int32 ids and float32 log-probabilities, [samples, 1 + likeliest]."""
        return self.packed[:, _IDS].int().numpy().tobytes(), self.packed[:, _LOGPROBS].numpy().tobytes()


class SampledTokens:
    """A `SamplerOutput` that has reached the host, as lists."""

    def __init__(self, packed: np.ndarray) -> None:
        self._packed = packed
        self.ids: list[int] = list(map(int, packed[:, _IDS, _CHOSEN].tolist()))
        self.logprobs: list[float] = packed[:, _LOGPROBS, _CHOSEN].tolist()

    def add_likeliest(self, index: int, token: pb.Token) -> None:
        """Write a sample's likeliest tokens into a message."""
        top_ids, top_logprobs = self._packed[index, :, 1:].tolist()
        count = sum(value > -math.inf for value in top_logprobs)
        token.top_ids.extend(map(int, top_ids[:count]))
        token.top_logprobs.extend(top_logprobs[:count])

    def as_message(self, index: int) -> pb.Token:
        token = pb.Token(id=self.ids[index], logprob=self.logprobs[index])
        self.add_likeliest(index, token)
        return token
