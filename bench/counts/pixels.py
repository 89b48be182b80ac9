"""The longest that a photo holds the router's event loop, from its request's first byte to the end of its answer.

A task on that loop asks to be woken every millisecond. A hold is the time between two of its turns, less the time for
which the loop's thread was ready and the system ran something else. So it includes waits for the GIL.
"""

import asyncio
import multiprocessing
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from bench.counts.stub_server import stub_server, twin_folder
from tests.support.pictures import data_uri, picture

_SIZES = {"12 MP": (4000, 3000), "1080p": (1920, 1080)}
_PHOTOS = 7


def main() -> None:
    photos = {
        name: [data_uri(picture(seed, *size), "JPEG", quality=95) for seed in range(_PHOTOS)]
        for name, size in _SIZES.items()
    }
    longest = multiprocessing.get_context("spawn").RawValue("d")
    with twin_folder() as model:
        for ranks in 1, 2:
            with stub_server(model, ranks, partial(_watch_loop, longest)) as server:
                for name, uris in photos.items():
                    holds = [1000 * _longest_hold(server.port, uri, longest) for uri in uris]
                    print(
                        f"{name} photo, {ranks} rank(s): longest hold of the event loop "
                        f"{statistics.median(holds):.1f} ms (median of {_PHOTOS}; {min(holds):.1f} to {max(holds):.1f})"
                    )


def _longest_hold(port: int, uri: str, longest: Any) -> float:
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": uri}}]}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
        request = client.build_request("POST", "/v1/chat/completions", json={"messages": [message], "max_tokens": 4})
        longest.value = 0
        client.send(request).raise_for_status()
    time.sleep(0.1)  # in which the router frees what the request held
    return longest.value


async def _watch_loop(longest: Any) -> None:
    before = _clock()
    while True:
        await asyncio.sleep(0.001)
        now = _clock()
        longest.value = max(longest.value, now - before)
        before = now


def _clock() -> float:
    """Return seconds that stand still while this thread waits for a core, where Linux says how long that is."""
    path = Path("/proc/thread-self/schedstat")
    waited = int(path.read_text().split()[1]) / 1e9 if path.exists() else 0
    return time.perf_counter() - waited


if __name__ == "__main__":
    main()
