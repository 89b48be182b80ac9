"""The sampler's output."""

import math
from dataclasses import dataclass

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
    def empty(cls, samples: int, likeliest: int, device: torch.device) -> "SamplerOutput":
        return cls(torch.full((samples, 2, 1 + likeliest), -math.inf, device=device))

    @classmethod
    def of_given(cls, token_ids: Tensor, logprobs: Tensor, likeliest: int) -> "SamplerOutput":
        """Score [samples] tokens that were given and not chosen, under [samples, vocabulary] log-probabilities."""
        output = cls.empty(len(token_ids), likeliest, logprobs.device)
        output.set_chosen(token_ids, logprobs.gather(-1, token_ids[:, None])[:, 0])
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

    def set_chosen(self, token_ids: Tensor, logprobs: Tensor) -> None:  # both [samples]
        self.packed[:, _IDS, _CHOSEN] = token_ids
        self.packed[:, _LOGPROBS, _CHOSEN] = logprobs

    def set_likeliest(self, samples: Tensor | slice, token_ids: Tensor, logprobs: Tensor) -> None:  # both [samples, k]
        self.packed[samples, :, 1 : 1 + token_ids.shape[1]] = torch.stack([token_ids.float(), logprobs], dim=1)

    def as_bytes(self) -> tuple[bytes, bytes]:
        """Read an output that is on the host: int32 ids and float32 log-probabilities, [samples, 1 + likeliest]."""
        return self.packed[:, _IDS].int().numpy().tobytes(), self.packed[:, _LOGPROBS].numpy().tobytes()

    def as_tokens(self) -> list[pb.Token]:
        """Read an output that is on the host."""
        tokens = []
        for (token_id, *top_ids), (logprob, *top_logprobs) in self.packed.tolist():
            token = pb.Token(id=int(token_id), logprob=logprob)
            if top_ids:
                count = sum(value > -math.inf for value in top_logprobs)
                token.top_ids.extend(map(int, top_ids[:count]))
                token.top_logprobs.extend(top_logprobs[:count])
            tokens.append(token)
        return tokens
