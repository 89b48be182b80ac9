"""Commits a step: gives its rows the tokens that it has chosen, and writes those into the reply."""

import math
from collections import defaultdict

from trifocal_proto import generate_pb2 as pb
from trifocal_shard.sampling.bans import NO_TOKEN_LEFT
from trifocal_shard.sampling.beams import report_beams, step_beams
from trifocal_shard.sampling.output import SampledTokens, SamplerOutput
from trifocal_shard.scheduling.advance import Advance
from trifocal_shard.scheduling.running import RunningRequests
from trifocal_shard.speculation.draft import Draft, KeptDraft
from trifocal_shard.state.batch import Successors
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.row import Row


class StepCommit:
    """The commit of one step. It skips the rows that were released after the launch, whose slots others may have."""

    def __init__(self, running: RunningRequests, tokens: SampledTokens, reply: pb.StepReply) -> None:
        self._running = running
        self._tokens = tokens
        self._reply = reply
        self._add_token = reply.tokens.add
        self._successors: dict[Row, Successors] = {}
        self._failed: set[RowGroup] = set()

    def run(self, step: Advance) -> list[KeptDraft]:
        """Return what the rows that go on have kept of their drafts."""
        for group in step.prompts_done:
            if group.row_count:
                self._report_prompt(group)

        samples = step.samples
        beam_samples: defaultdict[RowGroup, list[int]] = defaultdict(list)
        for index, row in enumerate(samples.rows):
            if row.is_released:
                continue
            if row.group.beam_width:
                beam_samples[row.group].append(index)
            elif row not in step.drafts:
                self._extend(row, index)
            elif index not in samples.drafts:  # the first of the row's samples
                self._extend_along(row, step.drafts[row], index)
        for indexes in beam_samples.values():
            self._extend_beams([samples.rows[index] for index in indexes], indexes)

        for batch_id, batch in self._running.batches.items():
            if batch:
                self._running.batches[batch_id] = batch.commit(self._successors)
        if self._failed:
            self._running.drop(lambda row: row.group in self._failed)  # as the router may admit them again
        return self._kept_drafts(step.drafts)

    def _kept_drafts(self, drafts: dict[Row, Draft]) -> list[KeptDraft]:
        kept_drafts = []
        start = 0
        for row, draft in drafts.items():
            if not row.is_released and (kept := self._successors[row].drafted_tokens):
                kept_drafts.append(KeptDraft(row.state, range(start, start + kept)))
            start += len(draft)
        return kept_drafts

    def _report_prompt(self, group: RowGroup) -> None:
        done = self._reply.prompts_done.add(request_id=group.id, cached_tokens=group.cached_tokens)
        if group.prompt_scores:
            done.scored_ids, done.scored_logprobs = SamplerOutput.concatenate(group.prompt_scores).as_bytes()
            group.prompt_scores = []
        if group.encoding_times:
            done.images_encoded = len(group.encoding_times)
            done.vision_ended_ago = min(time.end.seconds_ago() for time in group.encoding_times)
            done.vision_began_ago = max(time.start.seconds_ago() for time in group.encoding_times)

    def _extend_along(self, row: Row, draft: Draft, first_index: int) -> None:
        """Give a row its samples while they equal its draft, and the first that differs: the output of having none."""
        kept = 0
        token = self._extend(row, first_index)
        while token and kept < len(draft) and token.id == draft.token_ids[kept]:
            token.drafted_from = draft.sources[kept]
            kept += 1
            if row.is_released:
                break
            self._running.kv_cache.commit(row, len(row))
            token = self._extend(row, first_index + kept)
        if token:
            token.rejected_from = bytes(draft.sources[kept:])
        if not row.is_released:
            self._running.kv_cache.trim(row)
            self._successors[row] = Successors([row], kept)

    def _extend(self, row: Row, index: int) -> pb.Token | None:
        """Give a row the token of a sample, and release the row if that ends it. This runs for every token.

        Return the token's message, or None if the row fails.
        """
        tokens = self._tokens
        token_id = tokens.ids[index]
        logprob = tokens.logprobs[index]
        if not math.isfinite(logprob) or (row.matcher and row.matcher.is_error()):
            self._fail([row], _failure_of(row, logprob))
            return None

        row.append(token_id)
        group = row.group
        token = self._add_token()  # its keyword arguments are slower
        token.request_id = group.id
        token.id = token_id
        token.logprob = logprob
        if row.choice:
            token.choice = row.choice
        if group.top_logprobs:
            tokens.add_likeliest(index, token)
        if finish := group.finish_after(token_id, len(row.generated)):
            token.finish = finish
            self._release(row)
        return token

    def _extend_beams(self, rows: list[Row], indexes: list[int]) -> None:
        """Replace a request's beams with new ones. When there are none, the search has ended and is reported."""
        group = rows[0].group
        for row in rows:
            if row.matcher and row.matcher.is_error():
                self._fail(rows, _grammar_failure(row.matcher.get_error()))
                return
        beams = step_beams(rows, [self._tokens.as_message(index) for index in indexes], self._running)
        # All the beams stand at the same position, so the new ones take the place of the first.
        self._successors |= dict.fromkeys(rows, Successors([]))
        self._successors[rows[0]] = Successors(beams)
        if beams:
            self._reply.beam_lengths[group.id] = len(beams[0].generated)
        else:
            report_beams(group, self._reply)

    def _fail(self, rows: list[Row], failure: pb.StepReply.Failure) -> None:
        failure.request_id = rows[0].group.id
        failure.after_drafts = rows[0].group.has_drafted_in_grammar
        self._reply.failures.append(failure)
        self._failed.add(rows[0].group)
        for row in rows:
            self._release(row)

    def _release(self, row: Row) -> None:
        self._running.release(row)
        self._successors[row] = Successors([])


def _failure_of(row: Row, logprob: float) -> pb.StepReply.Failure:
    """Return why a row cannot take a token that has this log-probability."""
    if row.matcher and row.matcher.is_error():
        return _grammar_failure(row.matcher.get_error())
    if logprob == -math.inf:
        return pb.StepReply.Failure(message=NO_TOKEN_LEFT, is_requests_fault=True)
    return pb.StepReply.Failure(message="the logits are not finite; try another --dtype")


def _grammar_failure(error: str) -> pb.StepReply.Failure:
    message = f"the grammar gave up, as it is too complex: {error[:200]}"
    return pb.StepReply.Failure(message=message, grammar_gave_up=True)
