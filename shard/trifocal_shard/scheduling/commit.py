"""Commits a step: moves its rows past the tokens that they keep, and writes those into the reply."""

import math
from collections.abc import Iterator
from itertools import groupby, islice

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.sampling.bans import NO_TOKEN_LEFT
from trifocal_shard.sampling.beams import report_beams, step_beams
from trifocal_shard.sampling.output import SamplerOutput
from trifocal_shard.scheduling.plan import Chunk, StepPlan
from trifocal_shard.scheduling.running import RunningRequests
from trifocal_shard.state.batch import Successors
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.row import Row


class StepCommit:
    """The commit of one step. It skips the rows that were released after the launch, whose slots others may have."""

    def __init__(self, running: RunningRequests, reply: pb.StepReply) -> None:
        self._running = running
        self._kv_cache = running.kv_cache
        self._reply = reply
        self._failed: set[RowGroup] = set()

    def run(self, plan: StepPlan, sampled: list[pb.Token]) -> list[Row]:
        """Take a token for each of the plan's samples. Return the prefilling rows that can now join a batch."""
        tokens = iter(sampled)
        successors = self._commit_decodes(plan.decodes, tokens)
        for batch_id, batch in self._running.batches.items():
            if batch:
                self._running.batches[batch_id] = batch.advance(successors)

        joining = []
        for chunk in plan.prefills:
            joining += self._commit_prefill(chunk, list(islice(tokens, chunk.sample_count)))
        if self._failed:
            self._running.drop(lambda row: row.group in self._failed)  # as the router may admit them again
        return [row for row in joining if not row.is_released]

    def _commit_decodes(self, chunks: list[Chunk], tokens: Iterator[pb.Token]) -> dict[Row, Successors]:
        successors = {}
        for group, of_group in groupby(chunks, key=lambda chunk: chunk.row.group):
            if group.beam_width:
                successors.update(self._commit_beams(list(of_group), tokens))
                continue
            for chunk in of_group:
                own_tokens = list(islice(tokens, chunk.sample_count))
                if not chunk.row.is_released:
                    successors[chunk.row] = self._commit_decode(chunk, own_tokens)
        return successors

    def _commit_decode(self, chunk: Chunk, tokens: list[pb.Token]) -> Successors:
        """Keep the samples while they equal the draft, and the first that differs: the output of having no draft."""
        row = chunk.row
        kept = 0
        for token in tokens:
            kept += 1
            self._kv_cache.commit(row, chunk.start + kept)
            if not self._extend(row, token):
                return Successors([], kept)
            if kept <= len(chunk.draft) and token.id != chunk.draft[kept - 1]:
                self._kv_cache.trim(row)
                break
        return Successors([row], kept)

    def _commit_beams(self, chunks: list[Chunk], tokens: Iterator[pb.Token]) -> dict[Row, Successors]:
        """All of a request's beams stand at the same position, so the new ones take the place of the first."""
        rows = [chunk.row for chunk in chunks]
        for chunk in chunks:
            self._kv_cache.commit(chunk.row, chunk.stop)
        beams = self._extend_beams(rows, list(islice(tokens, len(rows))))
        successors = dict.fromkeys(rows, Successors([], new_tokens=1))
        successors[rows[0]] = Successors(beams, new_tokens=1)
        return successors

    def _commit_prefill(self, chunk: Chunk, tokens: list[pb.Token]) -> list[Row]:
        row = chunk.row
        self._kv_cache.commit(row, chunk.stop)
        if row.computed < len(row):
            return []
        self._running.prefilling.remove(row)

        rows = [row]
        if not row.group.is_prompt_done:
            self._report_prompt(row.group)
            if row.group.beam_width:
                return self._extend_beams(rows, tokens)
            rows = self._fork_choices(row)

        joining = []
        for sampled_row, token in zip(rows, tokens, strict=True):
            if self._extend(sampled_row, token):
                joining.append(sampled_row)
        return joining

    def _report_prompt(self, group: RowGroup) -> None:
        done = self._reply.prompts_done.add(request_id=group.id, cached_tokens=group.cached_tokens)
        if group.prompt_scores:
            done.scored_ids, done.scored_logprobs = SamplerOutput.concatenate(group.prompt_scores).as_bytes()
        if group.encoding_times:
            done.images_encoded = len(group.encoding_times)
            done.vision_ended_ago = min(time.seconds_since_end() for time in group.encoding_times)
            done.vision_began_ago = max(time.seconds_since_start() for time in group.encoding_times)
        group.is_prompt_done = True
        group.scores_prompt = False
        group.prompt_scores = []

    def _fork_choices(self, first: Row) -> list[Row]:
        """Make a row for each choice, and return the new choices' rows. Resumed ones wait again, to catch up."""
        choices = first.group.choices
        rows = [first] + [self._running.fork(first) for _ in range(len(choices) - 1)]
        for row, (index, choice) in zip(rows, choices.items(), strict=True):
            row.choice = index
            for token_id in choice.generated:
                self._running.append(row, token_id)
        self._running.prefilling += [row for row in rows if row.generated]
        return [row for row in rows if not row.generated]

    def _extend(self, row: Row, token: pb.Token) -> bool:
        """Give a row a token, and return whether it goes on. A row that does not is released."""
        if failure := _grammar_failure(row):
            self._fail([row], failure, grammar_gave_up=True)
            return False
        if math.isnan(token.logprob):
            self._fail([row], "the logits are not finite; try another --dtype")
            return False
        if token.logprob == -math.inf:
            self._fail([row], NO_TOKEN_LEFT, is_requests_fault=True)
            return False

        self._running.append(row, token.id)
        token.request_id = row.group.id
        token.choice = row.choice
        token.finish = row.group.finish_after(token.id, len(row.generated))
        self._reply.tokens.append(token)
        if token.finish:
            self._running.release(row)
        return not token.finish

    def _extend_beams(self, rows: list[Row], tokens: list[pb.Token]) -> list[Row]:
        """Return the beams that replace these. When there are none, the search has ended and is reported."""
        for row in rows:
            if failure := _grammar_failure(row):
                self._fail(rows, failure, grammar_gave_up=True)
                return []
        beams = step_beams(rows, tokens, self._running)
        if beams:
            self._reply.beam_lengths[beams[0].group.id] = len(beams[0].generated)
        else:
            report_beams(rows[0].group, self._reply)
        return beams

    def _fail(self, rows: list[Row], message: str, **cause: bool) -> None:
        self._reply.failures.add(request_id=rows[0].group.id, message=message, **cause)
        self._failed.add(rows[0].group)
        for row in rows:
            self._running.release(row)


def _grammar_failure(row: Row) -> str:
    """Return why the row's grammar cannot go on, or an empty string."""
    if row.matcher and row.matcher.is_error():
        return f"the grammar gave up, as it is too complex: {row.matcher.get_error()[:200]}"
    return ""
