"""The stages that turn a `Request` into a `Generation` that the scheduler can run.

1. Check: refuse what is over a limit, before any work is done (`limits.py`).
2. Grammar: write the grammar of its format or tools (`structured/`), and have the shards compile it.
3. Fetch: replace each URL among its media with the file's bytes (`media/fetch.py`).
4. Build: render the chat template, tokenize, and decode and resize the media, on a thread (`prompt.py`).
5. Fit: refuse what can never fit in the shard, and set `max_tokens` (`limits.py`).

Until the fourth stage a prompt is still an `InputPrompt`, so a stage before it may rewrite messages and media freely.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import InvalidRequestError, UnavailableError
from trifocal_router.generation import Generation
from trifocal_router.intake.limits import check_counts, fit
from trifocal_router.intake.media.fetch import Fetcher, urls_in
from trifocal_router.intake.prompt import Prompt, PromptBuilder
from trifocal_router.options import Options
from trifocal_router.params import Params
from trifocal_router.request import InputPrompt, Request
from trifocal_router.structured.constraint import grammar_of, tools_of
from trifocal_router.telemetry.timeline import Timeline

T = TypeVar("T")

_TEXT_WORKERS = 2
_MAX_LISTED_TOKENS = 1 << 18  # by `tokenize`, unless the model's context is longer


class Intake:
    """Runs the stages, and owns the threads for the slow ones, so that none of them blocks the event loop.

    `shard_info` returns the limits of the current shards, which a restart may change. `compile_grammar` raises if the
    shards refuse the grammar.
    """

    def __init__(
        self,
        prompts: PromptBuilder,
        options: Options,
        eos_token_ids: Sequence[int],
        shard_info: Callable[[], pb.ShardInfo],
        compile_grammar: Callable[[str], Awaitable[None]],
    ) -> None:
        self.media_workers = max(1, min(8, (os.cpu_count() or 1) // 2))
        self._prompts = prompts
        self._options = options
        self._eos_token_ids = eos_token_ids
        self._shard_info = shard_info
        self._compile_grammar = compile_grammar
        self._stop_reason = ""
        # Three pools, so that a line of text never waits behind a burst of photos, nor a photo behind a video.
        self._text_pool = ThreadPoolExecutor(_TEXT_WORKERS, "text-intake")
        self._image_pool = ThreadPoolExecutor(self.media_workers, "image-intake")
        self._video_pool = ThreadPoolExecutor(self.media_workers, "video-intake")

    async def process(self, requests: Sequence[Request], timelines: Sequence[Timeline]) -> list[Generation]:
        """Return a generation for each of the requests of one body, or raise for the first that is refused."""
        check_counts(requests, self._options, self._shard_info().vocab_size)

        grammars = []
        for request, timeline in zip(requests, timelines, strict=True):
            grammars.append(await self._prepare_grammar(request, timeline))

        fetched = await self._fetch([request.prompt for request in requests], timelines)

        generations = []
        for request, given, timeline, grammar in zip(requests, fetched, timelines, grammars, strict=True):
            prompt = await self._build(given, self._shard_info().max_total_tokens, timeline)
            params = fit(prompt, request.params, self._shard_info(), self._options.max_input_tokens)
            generation = Generation(prompt, params, self._prompts.tokenizer, self._eos_token_ids, timeline, grammar)
            generations.append(generation)
        return generations

    async def tokenize(self, given: InputPrompt) -> Prompt:
        """Check, fetch and build a prompt. It may be longer than the model takes, since callers want to find out."""
        info = self._shard_info()
        limit = max(_MAX_LISTED_TOKENS, info.max_total_tokens)
        check_counts([Request(given, Params())], self._options, info.vocab_size)
        (fetched,) = await self._fetch([given], timelines=())
        prompt = await self._build(fetched, limit, timeline=None)
        if len(prompt) > limit:
            raise InvalidRequestError(f"the prompt has {len(prompt)} tokens, and at most {limit} are listed")
        return prompt

    def stop(self, reason: str) -> None:
        """Let the threads end. A request that still needs one fails with this reason."""
        self._stop_reason = reason
        for pool in self._text_pool, self._image_pool, self._video_pool:
            pool.shutdown(wait=False)

    async def _prepare_grammar(self, request: Request, timeline: Timeline) -> str:
        """Return the request's grammar once the shards have compiled it, or an empty string if it has none."""
        if not (request.params.format or tools_of(request)):
            return ""
        grammar = await self._run_in(self._text_pool, grammar_of, request, self._options, self._prompts.tokenizer)
        if grammar:
            with timeline.inside("grammar compiling"):
                await self._compile_grammar(grammar)
        return grammar

    async def _fetch(self, prompts: list[InputPrompt], timelines: Sequence[Timeline]) -> list[InputPrompt]:
        if not any(urls_in(prompt) for prompt in prompts):
            return prompts
        with ExitStack() as stages:
            for timeline in timelines:
                stages.enter_context(timeline.inside("fetch"))
            return await Fetcher(self._options).fetch_all(prompts)

    async def _build(self, given: InputPrompt, max_tokens: int, timeline: Timeline | None) -> Prompt:
        abandoned = threading.Event()  # a thread cannot be cancelled, so it is told when nobody waits for it
        try:
            return await self._run_in(
                self._pool_for(given), self._prompts.build, given, max_tokens, timeline, abandoned
            )
        finally:
            abandoned.set()

    def _pool_for(self, prompt: InputPrompt) -> ThreadPoolExecutor:
        if any(item.kind == "video" for item in prompt.media):
            return self._video_pool
        return self._image_pool if prompt.media else self._text_pool

    async def _run_in(self, pool: ThreadPoolExecutor, work: Callable[..., T], *arguments: Any) -> T:
        if self._stop_reason:
            raise UnavailableError(self._stop_reason)
        return await asyncio.get_running_loop().run_in_executor(pool, work, *arguments)
