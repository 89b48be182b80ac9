"""Tries each grammar in a worker process, so that a shard sees only those that are known to be safe."""

from collections.abc import Callable, Sequence

from trifocal_router.errors import InvalidRequestError
from trifocal_router.structured.trial_job import GrammarTester, TrialJob, TrialResult
from trifocal_router.worker_process import (
    JobCrashedError,
    JobLimits,
    JobMemoryError,
    JobRaisedError,
    JobTimeoutError,
    WorkerProcess,
)

__all__ = ["GrammarTrials", "TrialResult", "TrialTimeoutError"]

_MEMORY_BYTES = 512 << 20


class TrialTimeoutError(Exception):
    """A trial used more CPU time than it was given. With more, the grammar may yet pass."""


class GrammarTrials:
    """Owns the worker process in which grammars are compiled and walked, for one vocabulary."""

    def __init__(self, tokenizer_json: Callable[[], str], vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        """Start nothing yet. `tokenizer_json` is called off the event loop, whenever the worker process starts."""
        self._worker: WorkerProcess[TrialJob, TrialResult | str] = WorkerProcess(
            GrammarTester, lambda: (tokenizer_json(), vocab_size, list(eos_token_ids))
        )

    async def run(self, grammar: str, cpu_seconds: float) -> TrialResult:
        """Return what the grammar costs, or raise `InvalidRequestError` or `TrialTimeoutError`."""
        try:
            outcome = await self._worker.run(TrialJob(grammar, cpu_seconds), JobLimits(cpu_seconds, _MEMORY_BYTES))
        except JobTimeoutError as error:
            raise TrialTimeoutError(str(error)) from None
        except JobCrashedError:
            outcome = "it is too deeply nested or too complex to compile"
        except (JobMemoryError, JobRaisedError) as error:
            outcome = str(error)
        if isinstance(outcome, str):
            raise InvalidRequestError(f"grammar is not valid: {outcome}")
        return outcome

    def close(self) -> None:
        """End the worker process and the trials in it."""
        self._worker.close()
