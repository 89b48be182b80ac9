"""The requests that the measurements make, over HTTP."""

import asyncio
import subprocess
from itertools import count

from tests.support.pictures import data_uri, encoded, picture
from tests.support.servers import serving
from trifocal.cli.load_generator import connect
from trifocal_router.options import CPU_MODEL

QUESTION = "Describe this picture."
_seeds = count()


def smolvlm_server(longest_edge, *flags):
    return serving(CPU_MODEL, f"--max-pixels={longest_edge**2}", *flags, stderr=subprocess.DEVNULL)


def new_photo(width=1024, height=768):
    """JPEG bytes that no cache has seen."""
    return encoded(picture(next(_seeds), width, height), "JPEG", quality=90)


def message(*parts, role="user"):
    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return {"type": "image_url", "image_url": {"url": data_uri(item, "JPEG")}}

    return {"role": role, "content": list(map(part, parts))}


def chat_body(messages, tokens, **more):
    return {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True} | more


def ask(server, messages, tokens):
    """A timed answer."""
    return _with_client(server, lambda client: client.ask(messages, tokens))


def ask_at_once(server, questions, tokens):
    return _with_client(server, lambda client: client.ask_all(questions, tokens, len(questions)))


def _with_client(server, work):
    async def run():
        async with connect(server.url, model="any") as client:
            return await work(client)

    return asyncio.run(run())
