"""The requests that the measurements make, over HTTP, and how figures are printed."""

import subprocess
import time
from itertools import count
from statistics import median

from tests.support.pictures import data_uri, encoded, picture
from tests.support.servers import serving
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


def timed_stream(server, messages, tokens):
    """The seconds from the request to each token, and the text."""
    body, times, text = chat_body(messages, tokens, stream=True), [], ""
    started = time.perf_counter()
    with server.stream("/v1/chat/completions", body) as events:
        for event in events:
            if event != "[DONE]":
                times.append(time.perf_counter() - started)
                text += event["choices"][0]["delta"]["content"]
    assert len(times) == tokens
    return times, text


def seconds(work, *args, **keywords):
    started = time.perf_counter()
    work(*args, **keywords)
    return time.perf_counter() - started


def report(name, values, unit=""):
    print(f"{name:<66}{median(values):>8.3g} {unit:<9}({min(values):.3g} to {max(values):.3g})", flush=True)


def report_ratio(name, numerators, denominators):
    """Round by round, because the machine's speed drifts."""
    report(name, [a / b for a, b in zip(numerators, denominators, strict=True)], "x")
