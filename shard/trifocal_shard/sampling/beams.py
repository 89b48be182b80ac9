"""One step of beam search, scored and stopped as transformers' `generate` does at its defaults."""

from typing import NamedTuple

import numpy as np

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.sampling.bans import NO_TOKEN_LEFT
from trifocal_shard.scheduling.running import RunningRequests
from trifocal_shard.state.group import FinishedBeam, RowGroup
from trifocal_shard.state.row import Row


class _Candidate(NamedTuple):
    """A beam with one more token."""

    total_logprob: float
    parent: Row
    sample: pb.Token  # the parent's, which has its likeliest tokens
    token_id: int
    logprob: float


def step_beams(rows: list[Row], samples: list[pb.Token], running: RunningRequests) -> list[Row]:
    """Release a request's beams, and return their best continuations. An empty list ends the search."""
    group = rows[0].group
    width = group.beam_width
    length = len(rows[0].generated) + 1
    length_factor = length**group.length_penalty

    beams: list[Row] = []
    for place, candidate in enumerate(_best_first(rows, samples)):
        token = _token_of(candidate, length)
        if not token.finish:
            beams.append(_continued(candidate, token, running))
        elif place < width:
            score = candidate.total_logprob / length_factor
            group.finished_beams.append(FinishedBeam(score, [*candidate.parent.beam_tokens, token]))
        if len(beams) == width or (length == group.max_new_tokens and place == width):
            break
    group.finished_beams.sort(key=lambda beam: -beam.score)
    del group.finished_beams[width:]
    for row in rows:
        running.release(row)

    if beams and len(group.finished_beams) == width:
        best_running_score = beams[0].beam_logprob / length_factor
        if best_running_score <= group.finished_beams[-1].score:
            for beam in beams:
                running.release(beam)
            return []
    return beams


def report_beams(group: RowGroup, reply: pb.StepReply) -> None:
    """Send the finished beams as the request's choices, best first. If a grammar allows too few, the last repeats."""
    if not group.finished_beams:
        message = NO_TOKEN_LEFT if group.has_bans else "beam search found no sequence"
        reply.failures.add(request_id=group.id, message=message, is_requests_fault=group.has_bans)
        return
    for place, choice in enumerate(group.choices):
        beam = group.finished_beams[min(place, len(group.finished_beams) - 1)]
        for token in beam.tokens:
            token.choice = choice
            reply.tokens.append(token)


def _best_first(rows: list[Row], samples: list[pb.Token]) -> list[_Candidate]:
    candidates = []
    for row, sample in zip(rows, samples, strict=True):
        for token_id, logprob in zip(sample.top_ids, sample.top_logprobs, strict=True):
            total = float(np.float32(row.beam_logprob + logprob))  # transformers adds in float32
            candidates.append(_Candidate(total, row, sample, token_id, logprob))
    return sorted(candidates, key=lambda candidate: -candidate.total_logprob)


def _token_of(candidate: _Candidate, length: int) -> pb.Token:
    group = candidate.parent.group
    shown = group.top_logprobs
    return pb.Token(
        request_id=group.id,
        id=candidate.token_id,
        logprob=candidate.logprob,
        finish=group.finish_after(candidate.token_id, length),
        top_ids=candidate.sample.top_ids[:shown],
        top_logprobs=candidate.sample.top_logprobs[:shown],
    )


def _continued(candidate: _Candidate, token: pb.Token, running: RunningRequests) -> Row:
    beam = running.fork(candidate.parent)
    beam.append(token.id)
    beam.beam_tokens.append(token)
    beam.beam_logprob = candidate.total_logprob
    return beam
