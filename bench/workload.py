"""The models and servers that are measured, and the requests that they get over HTTP."""

import asyncio
import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import psutil

from bench.sides import Side
from tests.support.pictures import data_uri, encoded, picture
from tests.support.servers import Server, serving
from trifocal.cli.load_generator import Answer, Client, connect
from trifocal_router.options import CPU_MODEL

Json = dict[str, Any]
Result = TypeVar("Result")

CHAT_ROUTE = "/v1/chat/completions"
QUESTION = "Describe this picture."
# Greedy answers that are forced to a length fall into loops, which drafts would make several times faster.
NO_DRAFTS = "--speculate=0"
TEMPLATE_TOKENS = 9  # that SmolVLM's chat template adds to a question
# The changes to the Qwen2-VL twin's config that give it the real model's size.
QWEN2_VL_2B = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {"depth": 32, "embed_dim": 1280, "num_heads": 16, "mlp_ratio": 4, "hidden_size": 1536},
}
_seeds = count()


def smolvlm_server(longest_edge: int, *flags: str) -> AbstractContextManager[Server]:
    return serving(CPU_MODEL, f"--max-pixels={longest_edge**2}", NO_DRAFTS, *flags, stderr=subprocess.DEVNULL)


@contextmanager
def twin_folder(**changes: Any) -> Iterator[Path]:
    """Write the Qwen2-VL twin to a temporary folder."""
    from tests.support import twins  # here, since it imports torch and transformers

    with tempfile.TemporaryDirectory() as folder:
        yield twins.write_qwen2_vl(Path(folder), **changes)


@contextmanager
def twin_server(*flags: str) -> Iterator[Server]:
    """Serve the Qwen2-VL twin, on which the server's own costs are not lost beside the model's."""
    with twin_folder() as folder, serving(folder, NO_DRAFTS, *flags, stderr=subprocess.DEVNULL) as server:
        yield server


def new_photo(width: int = 1024, height: int = 768) -> bytes:
    """Return a JPEG file that no cache has seen."""
    return encoded(picture(next(_seeds), width, height), "JPEG", quality=90)


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def message(*parts: str | bytes, role: str = "user") -> Json:
    """Return a chat message of texts and JPEG files."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else image_part(data_uri(part, "JPEG"))
        for part in parts
    ]
    return {"role": role, "content": content}


def chat_body(messages: Sequence[Json], tokens: int, **more: Any) -> Json:
    """Return a request for a greedy answer of exactly so many tokens."""
    return {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True} | more


def ask(server: Server, messages: Sequence[Json], tokens: int) -> Answer:
    """Return one timed answer."""
    return _with_client(server, lambda client: client.ask(messages, tokens))


def ask_at_once(server: Server | Side, questions: Sequence[Json], tokens: int) -> list[Answer]:
    """Return the timed answers to questions that each have a client of their own."""
    return _with_client(server, lambda client: client.ask_all(questions, tokens, len(questions)))


def cpu_seconds(process: psutil.Process) -> float:
    """Return the CPU time that a process has used so far."""
    times = process.cpu_times()
    return times.user + times.system


def _with_client(server: Server | Side, work: Callable[[Client], Awaitable[Result]]) -> Result:
    async def run() -> Result:
        async with connect(server.url, model="any") as client:
            return await work(client)

    return asyncio.run(run())
