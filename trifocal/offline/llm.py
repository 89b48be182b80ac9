"""The Python API: the same router and shard as the server's, with no HTTP port."""

import asyncio
import itertools
import operator
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from trifocal.offline.background import BackgroundEngine
from trifocal.offline.inputs import Conversation, Input, conversation_prompt, raw_prompt
from trifocal.offline.outputs import BeamSearchOutput, OutputBuilder, RequestOutput, beam_search_output
from trifocal.offline.params import BeamSearchParams, SamplingParams, translate
from trifocal_router.errors import InvalidRequestError
from trifocal_router.generation import Generation
from trifocal_router.options import Options
from trifocal_router.request import ChatPrompt, RawPrompt, Request

T = TypeVar("T")
Prompts = Input | Conversation | Iterable[Input | Conversation]

_VLLM_NAMES = {
    "max_num_seqs": "max_concurrent_requests",
    "max_model_len": "max_total_tokens",
    "max_num_batched_tokens": "max_batch_prefill_tokens",
    "tensor_parallel_size": "num_shard",
    "gpu_memory_utilization": "cuda_memory_fraction",
    "enable_prefix_caching": "prefix_caching",
}
_VLLM_DTYPES = {"half": "float16", "float": "float32"}


class LLM:
    """A model, ready to answer. It stops at `close()`, at the end of a `with`, or when Python exits.

    `options` are the server's flags with underscores, such as `dtype` and `max_pixels`. `max_num_seqs` is how many
    requests run at once, however many beams each has. `trust_remote_code` is accepted, but no such code is ever run.
    """

    def __init__(
        self,
        model: str | os.PathLike | None = None,
        *,
        trust_remote_code: bool = False,
        **options: Any,
    ) -> None:
        options = {_VLLM_NAMES.get(name, name): value for name, value in options.items()}
        dtype = str(options.pop("dtype", "auto")).removeprefix("torch.")
        model_id = options.pop("model_id", None) if model is None else os.fspath(model)
        options = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in options.items()
        }
        self._background = BackgroundEngine(Options(model_id, dtype=_VLLM_DTYPES.get(dtype, dtype), **options))
        self._finalizer = weakref.finalize(self, self._background.close)

    def generate(
        self,
        prompts: Prompts,
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer raw prompts, in their order. An iterable is read only as fast as it is answered."""
        return self._run(prompts, sampling_params or SamplingParams(), _request_output, use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answer one conversation or several, through the model's chat template."""
        return self._run(messages, sampling_params or SamplingParams(), _request_output, use_tqdm, chats_only=True)

    def beam_search(
        self, prompts: Prompts, params: BeamSearchParams | Sequence[BeamSearchParams], *, use_tqdm: bool = True
    ) -> list[BeamSearchOutput]:
        """Search for the likeliest answers to raw prompts or to conversations."""
        return self._run(prompts, params, lambda generation, *_: beam_search_output(generation), use_tqdm)

    async def stream(
        self, prompt: Input | Conversation, sampling_params: SamplingParams | None = None
    ) -> AsyncIterator[RequestOutput]:
        """The answer so far, each time that it grows. Works on any event loop. Leaving early cancels the request."""
        params = sampling_params or SamplingParams()
        request, loop, changed = self._request(prompt, params), asyncio.get_running_loop(), asyncio.Event()
        request.params.check_streamable()
        builder = _output_builder(request, params)
        started: list[Generation] = []

        def on_token(generation: Generation) -> None:
            started[:] = [generation]
            if not changed.is_set():
                loop.call_soon_threadsafe(changed.set)

        done = asyncio.wrap_future(self._background.submit(request, on_token))
        done.add_done_callback(lambda _: changed.set())
        try:
            while await changed.wait() and not done.done():
                changed.clear()
                yield builder.build(started[0], finished=False)
            yield builder.build(done.result())
        finally:
            done.cancel()

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(
        self,
        prompts: Any,
        params: Any,
        output: Callable[[Generation, Request, Any], T],
        use_tqdm: bool,
        chats_only: bool = False,
    ) -> list[T]:
        prompts = [prompts] if isinstance(prompts, str | Mapping) or _is_conversation(prompts) else prompts
        is_each = isinstance(params, Sequence)
        if is_each and len(params) != (count := operator.length_hint(prompts, len(params))):
            raise InvalidRequestError(f"there are {count} prompts but {len(params)} sets of parameters")

        def jobs() -> Iterator[tuple[tuple[int, Request, Any], Request]]:
            for index, (prompt, own) in enumerate(
                zip(prompts, params if is_each else itertools.repeat(params), strict=is_each)
            ):
                with _naming(index):
                    if chats_only and not _is_conversation(prompt):
                        raise InvalidRequestError(
                            "a conversation is a list of messages, each with a 'role' and 'content'"
                        )
                    request = self._request(prompt, own)
                yield (index, request, own), request

        results: dict[int, T] = {}
        progress = tqdm(total=operator.length_hint(prompts) or None, unit="prompt", disable=not use_tqdm)
        with progress, closing(self._background.as_completed(jobs())) as completed:
            for (index, request, own), future in completed:
                with _naming(index):
                    results[index] = output(future.result(), request, own)
                progress.update()
        return [results[index] for index in range(len(results))]

    def _request(self, given: Any, params: SamplingParams | BeamSearchParams) -> Request:
        prompt: RawPrompt | ChatPrompt = (
            conversation_prompt(given) if isinstance(given, list | tuple) else raw_prompt(given)
        )
        return Request(prompt, translate(params).with_defaults(self._background.engine.checkpoint.generation_config))


def _is_conversation(given: Any) -> bool:
    return isinstance(given, Sequence) and bool(given) and isinstance(given[0], Mapping) and "role" in given[0]


def _output_builder(request: Request, params: SamplingParams) -> OutputBuilder:
    return OutputBuilder(
        request.prompt.text if isinstance(request.prompt, RawPrompt) else None, params.logprobs is not None
    )


def _request_output(generation: Generation, request: Request, params: SamplingParams) -> RequestOutput:
    return _output_builder(request, params).build(generation)


@contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise ValueError(f"input {index}: {error}") from None
