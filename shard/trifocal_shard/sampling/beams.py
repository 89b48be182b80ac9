"""One step of beam search, scored and stopped as transformers' `generate` does at its defaults."""

import numpy as np

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.cache.page_pool import PagePool
from trifocal_shard.rows import Request, Row


def candidates_per_step(request: Request) -> int:
    """Enough that `beam_width` of them go on, even if every beam's likeliest tokens are the stop tokens."""
    return request.beam_width * max(2, 1 + len(request.stop_token_ids))


def step_beams(rows: list[Row], samples: list[pb.Token], pool: PagePool) -> list[tuple[int, Row]]:
    """Replace a request's rows by their best continuations, each with its parent's index. None ends the search."""
    request = rows[0].request
    width, length = request.beam_width, len(rows[0].generated) + 1
    candidates = [
        (float(np.float32(row.beam_logprob + logprob)), parent, token_id, logprob)
        for parent, (row, sample) in enumerate(zip(rows, samples, strict=True))
        for token_id, logprob in zip(sample.top_ids, sample.top_logprobs, strict=True)
    ]
    candidates.sort(key=lambda candidate: -candidate[0])

    successors: list[tuple[int, Row]] = []
    for rank, (total, parent, token_id, logprob) in enumerate(candidates):
        finish, shown = request.finish_after(token_id, length), request.sampling.top_logprobs
        token = pb.Token(request_id=request.id, id=token_id, logprob=logprob, finish=finish)
        token.top_ids.extend(samples[parent].top_ids[:shown])
        token.top_logprobs.extend(samples[parent].top_logprobs[:shown])
        if not finish:
            child = pool.fork(rows[parent])
            child.append(token_id)
            child.beam.append(token)
            child.beam_logprob = total
            successors.append((parent, child))
        elif rank < width:
            request.best_beams.append((total / length**request.length_penalty, [*rows[parent].beam, token]))
        if len(successors) == width or (length == request.max_new_tokens and rank == width):
            break
    request.best_beams.sort(key=lambda beam: -beam[0])
    del request.best_beams[width:]

    for row in rows:
        pool.release(row)
    if successors and len(request.best_beams) == width:
        best_running = successors[0][1].beam_logprob / length**request.length_penalty
        if best_running <= request.best_beams[-1][0]:
            for _, row in successors:
                pool.release(row)
            return []
    return successors


def report_beams(request: Request, reply: pb.StepReply) -> None:
    """Send the finished beams as the request's choices, best first. If a grammar allows too few, the last repeats."""
    if not request.best_beams:
        reply.failures.add(request_id=request.id, message="beam search found no sequence")
        return
    for index, choice in enumerate(request.choices):
        _, tokens = request.best_beams[min(index, len(request.best_beams) - 1)]
        for token in tokens:
            token.choice = choice
            reply.tokens.append(token)
