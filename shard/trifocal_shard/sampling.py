"""Chooses each row's next token, by that row's own settings.

Only operations whose result for a row does not depend on the other rows are used: on a CPU that
rules out `sum`, which splits a lone row between threads.
"""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from trifocal_kernels.reference import Kernels
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.beams import candidates_per_step
from trifocal_shard.rows import Row


def uniform(seed: int, index: int) -> float:
    """A number in [0, 1) for one token. With no stream to keep, a resumed request draws what it would have drawn."""
    digest = hashlib.blake2b(struct.pack("<2Q", seed, index), digest_size=3).digest()
    return int.from_bytes(digest, "little") / 2**24


def sample(logits: Tensor, rows: list[Row], kernels: Kernels) -> list[pb.Token]:
    """logits: [rows, vocabulary], float32, which are overwritten. Beam rows get only their likeliest tokens."""
    logprobs = logits.log_softmax(-1)
    beams = _select(logits, [bool(row.request.beam_width) for row in rows])
    if beams is not None:  # transformers' beam search penalises log-probabilities, and does not normalise again
        logits[beams] = logprobs[beams]
    changed = process(logits, rows, kernels)
    processed = [row.request.sampling.processed_logprobs and index in changed for index, row in enumerate(rows)]
    if (index := _select(logits, processed)) is not None:
        logprobs[index] = logits[index].log_softmax(-1)
    if beams is not None:
        logprobs[beams] = logits[beams]

    ids = _choose(logits, rows)
    chosen = logprobs.gather(-1, ids[:, None])[:, 0]
    tokens = [pb.Token(id=id_, logprob=logprob) for id_, logprob in zip(ids.tolist(), chosen.tolist(), strict=True)]
    _add_likeliest(tokens, logprobs, rows)
    return tokens


def process(logits: Tensor, rows: list[Row], kernels: Kernels) -> set[int]:
    """Apply every setting to the logits, in place and in transformers' order. Returns the rows that had any."""

    def at_least(values: Tensor, scores: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
        return values.masked_fill_(scores < kernels.cutoff(scores, weights, targets)[:, None], -math.inf)

    def temperature(values: Tensor, temperatures: Tensor) -> Tensor:
        return (values - values.amax(-1, keepdim=True)) / temperatures[:, None]

    def top_k(values: Tensor, k: Tensor) -> Tensor:
        return at_least(values, values, torch.ones_like(values), k)

    def top_p(values: Tensor, p: Tensor) -> Tensor:
        return at_least(values, values, values.softmax(-1), p)

    def min_p(values: Tensor, p: Tensor) -> Tensor:
        probabilities = values.softmax(-1)
        return values.masked_fill_(probabilities < probabilities.amax(-1, keepdim=True) * p[:, None], -math.inf)

    def typical_p(values: Tensor, p: Tensor) -> Tensor:
        probabilities, logprobs = values.softmax(-1), values.log_softmax(-1)
        mean_logprob = (probabilities * logprobs).nan_to_num_(0.0).cumsum(-1)[:, -1:]
        return at_least(values, -(logprobs - mean_logprob).abs(), probabilities, p)

    changed = _add_biases(logits, rows) | _penalize(logits, rows)
    drawn = {index: row.request.sampling for index, row in enumerate(rows) if row.request.sampling.temperature}
    stages: list[tuple[Callable[[Tensor, Tensor], Tensor], dict[int, float]]] = [
        (temperature, {i: s.temperature for i, s in drawn.items() if s.temperature != 1}),
        (top_k, {i: s.top_k for i, s in drawn.items() if s.top_k}),
        (top_p, {i: s.top_p for i, s in drawn.items() if s.HasField("top_p")}),
        (min_p, {i: s.min_p for i, s in drawn.items() if s.min_p}),
        (typical_p, {i: s.typical_p for i, s in drawn.items() if s.HasField("typical_p")}),
    ]
    for stage, settings in stages:
        if settings:
            index = _tensor(logits, list(settings), torch.int64)
            logits[index] = stage(logits[index], _tensor(logits, list(settings.values())).clamp(1e-30, 1e30))
            changed.update(settings)
    return changed


def _add_biases(logits: Tensor, rows: list[Row]) -> set[int]:
    biases: dict[tuple[int, int], float] = {}
    for index, row in enumerate(rows):
        request = row.request
        if request.sampling.logit_bias:
            biases |= {(index, token_id): bias for token_id, bias in request.sampling.logit_bias.items()}
        if len(row.generated) < request.min_new_tokens:
            biases |= {(index, token_id): -math.inf for token_id in request.stop_token_ids}
    if biases:
        where = _tensor(logits, list(biases), torch.int64).unbind(1)
        logits[where] += _tensor(logits, list(biases.values()))
    return {index for index, _ in biases}


def _penalize(logits: Tensor, rows: list[Row]) -> set[int]:
    """The repetition penalty counts the prompt too. The other two count generated tokens, unless the dialect says."""
    changed = set()
    for index, row in enumerate(rows):
        settings = row.request.sampling
        if not (settings.HasField("repetition_penalty") or settings.frequency_penalty or settings.presence_penalty):
            continue
        if row.counts is None:
            prompt = row.request.prompt.tolist()
            row.counts = Counter(prompt if settings.frequency_counts_prompt else dict.fromkeys(prompt, 0))
            row.counts.update(row.generated)
        ids, counts = _tensor(logits, list(row.counts), torch.int64), _tensor(logits, list(row.counts.values()))
        values = logits[index, ids]
        if settings.HasField("repetition_penalty"):
            penalty = min(max(settings.repetition_penalty, 1e-30), 1e30)
            values = torch.where(values > 0, values / penalty, values * penalty)
        logits[index, ids] = values - counts * settings.frequency_penalty - counts.sign() * settings.presence_penalty
        changed.add(index)
    return changed


def _choose(logits: Tensor, rows: list[Row]) -> Tensor:  # [rows]
    ids = logits.argmax(-1)
    drawn = [bool(row.request.sampling.temperature) for row in rows]
    if (index := _select(logits, drawn)) is not None:
        points = [
            uniform(row.request.seeds[row.choice], len(row.generated))
            for row, is_drawn in zip(rows, drawn, strict=True)
            if is_drawn
        ]
        cumulative = logits[index].softmax(-1).cumsum(-1)
        found = torch.searchsorted(cumulative, _tensor(logits, points)[:, None] * cumulative[:, -1:], right=True)
        ids[index] = found[:, 0].clamp(max=logits.shape[1] - 1)
    return ids


def _add_likeliest(tokens: list[pb.Token], logprobs: Tensor, rows: list[Row]) -> None:
    counts = [max(row.request.sampling.top_logprobs, candidates_per_step(row.request)) for row in rows]
    for count in set(counts) - {0}:  # apart, because how `topk` breaks a tie depends on its k
        indexes = [index for index, wanted in enumerate(counts) if wanted == count]
        values, ids = logprobs[_tensor(logprobs, indexes, torch.int64)].topk(min(count, logprobs.shape[1]))
        for index, row_values, row_ids in zip(indexes, values.tolist(), ids.tolist(), strict=True):
            possible = sum(value > -math.inf for value in row_values)
            tokens[index].top_ids.extend(row_ids[:possible])
            tokens[index].top_logprobs.extend(row_values[:possible])


def _select(beside: Tensor, wanted: list[bool]) -> Tensor | None:
    indexes = [index for index, is_wanted in enumerate(wanted) if is_wanted]
    return _tensor(beside, indexes, torch.int64) if indexes else None


def _tensor(beside: Tensor, values: list, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(values, dtype=dtype).to(beside.device)
