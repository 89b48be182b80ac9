"""Moves rows past a forward pass as soon as it is launched. This needs none of the tokens that the step will choose.

The device works in order, so what a launched step writes to a page is there for every later step.
"""

from dataclasses import dataclass

import numpy as np

from trifocal_shard.sampling.metadata import Samples
from trifocal_shard.scheduling.plan import Chunk, StepPlan
from trifocal_shard.scheduling.running import RunningRequests
from trifocal_shard.speculation.draft import Draft
from trifocal_shard.state.batch import EMPTY_BATCH, VlmBatch
from trifocal_shard.state.group import RowGroup
from trifocal_shard.state.row import Row


@dataclass(frozen=True)
class Advance:
    """What a step's launch leaves for its sampling and its commit."""

    samples: Samples
    drafts: dict[Row, Draft]
    joining: VlmBatch  # the rows that have been prefilling, and now have a token pending
    prompts_done: list[RowGroup]
    decoded_rows: int


def advance(running: RunningRequests, plan: StepPlan) -> Advance:
    """Count the plan's tokens as computed, fork the prompts that it finishes, and say what to sample.

    The step before must have been committed. The rows that this released are left out.
    """
    samples = _advance_running_rows(running, plan)
    decoded_rows = len(samples) - len(samples.drafts)

    joining: list[Row] = []
    logits_indexes: list[int] = []
    prompts_done = []
    step_tokens = plan.decode_tokens
    for chunk in plan.prefills:
        step_tokens += chunk.stop - chunk.start
        if chunk.row.is_released:
            continue
        group = chunk.row.group
        was_prompt_done = group.is_prompt_done
        rows = _advance_prefilling_row(running, chunk)
        joining += rows
        logits_indexes += [step_tokens - 1] * len(rows)
        if group.is_prompt_done and not was_prompt_done:
            prompts_done.append(group)

    batch = EMPTY_BATCH
    if joining:
        batch = VlmBatch.joining(joining)
        samples += Samples(joining, batch.slots, np.array(logits_indexes))
    drafts = {plan.batch.rows[index]: draft for index, draft in plan.drafts.items()}
    return Advance(samples, drafts, batch, prompts_done, decoded_rows)


def _advance_running_rows(running: RunningRequests, plan: StepPlan) -> Samples:
    """Move each past its newest token. How much of its draft a row keeps is for the commit to say."""
    samples = _samples_with_drafts(plan) if plan.drafts else _one_sample_each(plan.batch)
    running.kv_cache.commit_one_token([row for row in plan.batch.rows if not row.is_released])

    batch = running.batch(plan.batch_id)
    if batch:
        have_all_stepped = len(samples) - len(samples.drafts) == len(batch)
        has_stepped = have_all_stepped or samples.index_by_slot(running.slots)[batch.slots] >= 0
        running.batches[plan.batch_id] = batch.advance(has_stepped)
    return samples


def _one_sample_each(batch: VlmBatch) -> Samples:
    samples = Samples(batch.rows, batch.slots, np.arange(len(batch)))
    if any([row.is_released for row in batch.rows]):  # noqa: C419 (a generator takes three times as long)
        return samples.select([index for index, row in enumerate(batch.rows) if not row.is_released])
    return samples


def _samples_with_drafts(plan: StepPlan) -> Samples:
    """Return a sample after each row's newest token, and one after each token of its draft."""
    rows = []
    drafts = {}
    for index, row in enumerate(plan.batch.rows):
        rows.append(row)
        if draft := plan.drafts.get(index):
            for length in range(1, len(draft) + 1):
                drafts[len(rows)] = draft.head(length)
                rows.append(row)
    return Samples(rows, np.array([row.slot for row in rows]), np.arange(len(rows)), drafts)


def _advance_prefilling_row(running: RunningRequests, chunk: Chunk) -> list[Row]:
    """Return the rows that get a token from the chunk's last logits. At a prompt's end that is one for each choice."""
    row = chunk.row
    group = row.group
    running.kv_cache.commit(row, chunk.stop)
    if row.computed < len(row):
        return []
    running.prefilling.remove(row)
    if group.is_prompt_done:
        return [row]
    group.is_prompt_done = True
    group.scores_prompt = False
    return [row] if group.beam_width else _fork_choices(running, row)


def _fork_choices(running: RunningRequests, first: Row) -> list[Row]:
    """Make a row for each choice, and return the new choices' rows. Resumed ones wait again, to catch up."""
    choices = first.group.choices
    rows = [first] + [running.fork(first) for _ in range(len(choices) - 1)]
    for row, (index, choice) in zip(rows, choices.items(), strict=True):
        row.choice = index
        running.slots.settings["seed"][row.slot] = choice.seed
        for token_id in choice.generated:
            row.append(token_id)
    running.prefilling += [row for row in rows if row.generated]
    return [row for row in rows if not row.generated]
