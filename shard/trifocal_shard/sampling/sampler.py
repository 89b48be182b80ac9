"""Chooses each row's next token, by that row's own settings.

Only operations whose result for a row does not depend on the other rows are used: on a CPU that
rules out `sum`, which splits a lone row between threads.
"""

import hashlib
import math
import struct
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from trifocal_kernels.reference import Kernels
from trifocal_kernels.transfer import upload
from trifocal_proto import generate_pb2 as pb
from trifocal_shard.rows import Row
from trifocal_shard.sampling.beams import candidates_per_step


def uniform(seed: int, index: int) -> float:
    """A number in [0, 1) for one token. With no stream to keep, a resumed request draws what it would have drawn."""
    digest = hashlib.blake2b(struct.pack("<2Q", seed, index), digest_size=3).digest()
    return int.from_bytes(digest, "little") / 2**24


def likeliest_count(row: Row) -> int:
    return max(row.request.sampling.top_logprobs, candidates_per_step(row.request))


def sample(logits: Tensor, rows: list[Row], kernels: Kernels, out: Tensor, unread: Tensor | None = None) -> None:
    """Choose on the device, and read nothing back.

    logits: [rows, vocabulary], float32, which are overwritten.
    out: [rows, 2, 1 + likeliest], all minus infinity. It gets ids and log-probabilities: the chosen token's first.
    unread: [rows], a last generated token that the rows do not know of yet.
    """
    logprobs = logits.log_softmax(-1)
    beams = _select(logits, [bool(row.request.beam_width) for row in rows])
    if beams is not None:  # transformers' beam search penalises log-probabilities, and does not normalise again
        logits[beams] = logprobs[beams]
    changed = process(logits, rows, kernels, unread)
    processed = [row.request.sampling.processed_logprobs and index in changed for index, row in enumerate(rows)]
    if (index := _select(logits, processed)) is not None:
        logprobs[index] = logits[index].log_softmax(-1)
    if beams is not None:
        logprobs[beams] = logits[beams]

    ids = _choose(logits, rows, kernels, unread is not None)
    out[:, 0, 0], out[:, 1, 0] = ids, logprobs.gather(-1, ids[:, None])[:, 0]
    counts = [min(likeliest_count(row), logits.shape[1]) for row in rows]
    for count in set(counts) - {0}:  # apart, because how `topk` breaks a tie depends on its k
        index = _select(logits, [wanted == count for wanted in counts])
        values, top_ids = logprobs[index].topk(count)
        out[index, :, 1 : 1 + count] = torch.stack([top_ids.float(), values], dim=1)


def as_tokens(samples: np.ndarray) -> list[pb.Token]:
    tokens = []
    for ids, logprobs in samples.tolist():
        end = 1 + sum(logprob > -math.inf for logprob in logprobs[1:])
        tokens.append(
            pb.Token(id=int(ids[0]), logprob=logprobs[0], top_ids=map(int, ids[1:end]), top_logprobs=logprobs[1:end])
        )
    return tokens


def process(logits: Tensor, rows: list[Row], kernels: Kernels, unread: Tensor | None = None) -> set[int]:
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

    changed = _add_biases(logits, rows, unread is not None) | _penalize(logits, rows, unread) | _constrain(logits, rows)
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
            index = _tensor(logits, list(settings), np.int64)
            logits[index] = stage(logits[index], _tensor(logits, list(map(_finite, settings.values()))))
            changed.update(settings)
    return changed


def _add_biases(logits: Tensor, rows: list[Row], unread: int) -> set[int]:
    biases: dict[tuple[int, int], float] = {}
    for index, row in enumerate(rows):
        request = row.request
        if request.sampling.logit_bias:
            biases |= {(index, token_id): bias for token_id, bias in request.sampling.logit_bias.items()}
        if len(row.generated) + unread < request.min_new_tokens:
            biases |= {(index, token_id): -math.inf for token_id in request.stop_token_ids}
    if biases:
        where = _tensor(logits, list(biases), np.int64).unbind(1)
        logits[where] += _tensor(logits, list(biases.values()))
    return {index for index, _ in biases}


def _penalize(logits: Tensor, rows: list[Row], unread: Tensor | None) -> set[int]:
    """The repetition penalty counts the prompt too. The other two count generated tokens, unless the dialect says."""
    counted = {index: counts for index, row in enumerate(rows) if (counts := _token_counts(row)) is not None}
    if not counted:
        return set()
    owners = _tensor(logits, np.repeat(list(counted), [len(counts) for counts in counted.values()]), np.int64)
    ids = _tensor(logits, np.concatenate([np.fromiter(counts, np.int64) for counts in counted.values()]), np.int64)
    times = _tensor(logits, np.concatenate([np.fromiter(counts.values(), np.float32) for counts in counted.values()]))
    if unread is not None:
        # If an unread token has an entry already, that entry and its new one get the same count, and write the same.
        penalized, is_unread = _tensor(logits, list(counted), np.int64), ids == unread[owners]
        own_times = times.new_ones(len(rows)).index_add_(0, owners, times * is_unread)[penalized]
        owners, ids = torch.cat([owners, penalized]), torch.cat([ids, unread[penalized]])
        times = torch.cat([times + is_unread, own_times])

    def penalties(settings: pb.Sampling) -> list[float]:
        return [_finite(settings.repetition_penalty or 1), settings.frequency_penalty, settings.presence_penalty]

    repetition, frequency, presence = _tensor(logits, [penalties(row.request.sampling) for row in rows])[owners].unbind(
        1
    )
    values = logits[owners, ids]
    values = torch.where(values > 0, values / repetition, values * repetition)
    logits[owners, ids] = values - times * frequency - times.sign() * presence
    return set(counted)


def _constrain(logits: Tensor, rows: list[Row]) -> set[int]:
    masks = {index: row.matcher.compute_bitmask() for index, row in enumerate(rows) if row.matcher}
    if masks:
        bits = ~np.frombuffer(b"".join(masks.values()), np.uint8).reshape(len(masks), -1)
        forbidden = np.unpackbits(bits, axis=1, count=logits.shape[1], bitorder="little").view(bool)
        index = _tensor(logits, list(masks), np.int64)
        logits[index] = logits[index].masked_fill_(_tensor(logits, forbidden, bool), -math.inf)
    return set(masks)


def _token_counts(row: Row) -> Counter[int] | None:
    settings = row.request.sampling
    if row.counts is None and (settings.repetition_penalty or settings.frequency_penalty or settings.presence_penalty):
        prompt = row.request.prompt.tolist()
        row.counts = Counter(prompt if settings.frequency_counts_prompt else dict.fromkeys(prompt, 0))
        row.counts.update(row.generated)
    return row.counts


def _choose(logits: Tensor, rows: list[Row], kernels: Kernels, unread: int) -> Tensor:  # [rows]
    ids = kernels.argmax(logits)
    drawn = [bool(row.request.sampling.temperature) for row in rows]
    if (index := _select(logits, drawn)) is not None:
        points = [
            uniform(row.request.seeds[row.choice], len(row.generated) + unread)
            for row, is_drawn in zip(rows, drawn, strict=True)
            if is_drawn
        ]
        cumulative = logits[index].softmax(-1).cumsum(-1)
        found = torch.searchsorted(cumulative, _tensor(logits, points)[:, None] * cumulative[:, -1:], right=True)
        # A GPU's running sum is not exactly flat over tokens that were ruled out, so one of them can be found.
        found = found[:, 0].clamp(max=logits.shape[1] - 1)
        ids[index] = torch.where(logits[index, found] > -math.inf, found, ids[index])
    return ids


def _select(beside: Tensor, wanted: list[bool]) -> Tensor | None:
    indexes = [index for index, is_wanted in enumerate(wanted) if is_wanted]
    return _tensor(beside, indexes, np.int64) if indexes else None


def _tensor(beside: Tensor, values: list | np.ndarray, dtype: type = np.float32) -> Tensor:
    return upload(np.asarray(values, dtype), beside.device)


def _finite(setting: float) -> float:
    """Within what float32 can multiply and divide by."""
    return min(max(setting, 1e-30), 1e30)
