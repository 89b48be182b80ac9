"""SmolVLM here, over HTTP, and in transformers' `generate`, in this process. The sides take turns."""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from PIL import Image

from bench.figures import TokenClock, decode_rate, report, report_ratio, seconds
from bench.workload import CHAT_ROUTE, QUESTION, ask, chat_body, message, new_photo, smolvlm_server
from tests.support.engines import chat
from tests.support.oracle import Oracle
from tests.support.servers import Server
from trifocal_models.loading.hub import find_checkpoint
from trifocal_router.options import CPU_MODEL
from trifocal_router.request import ChatPrompt

STORY = "Tell a long story about a lighthouse."
TOKENS = 128
BEAM_PHOTOS = 5
BEAM_WIDTH = 3


def speed(rounds: int) -> None:
    for_decode = _in_fastest_dtype(
        lambda oracle: oracle.generate(chat(STORY), max_new_tokens=24, min_new_tokens=24), 1024
    )
    for_prefill = _in_fastest_dtype(lambda oracle: oracle.generate(chat(STORY * 60), max_new_tokens=1), 1024)
    our_rates = []
    their_rates = []
    our_waits = []
    their_waits = []
    with smolvlm_server(1024) as server:
        for _ in range(rounds):
            our_rates.append(ask(server, [message(STORY)], TOKENS).decode_rate)
            clock = TokenClock()
            for_decode.generate(chat(STORY), max_new_tokens=TOKENS, min_new_tokens=TOKENS, streamer=clock)
            their_rates.append(decode_rate(clock.times, TOKENS))

            photo = new_photo()
            answer = ask(server, [message(photo, QUESTION)], 1)
            our_waits.append(answer.first_token_seconds)
            their_waits.append(seconds(for_prefill.generate, _photo_prompt(photo), max_new_tokens=1))
            assert answer.prompt_tokens == for_prefill.inputs(_photo_prompt(photo))["input_ids"].numel()

    report("Decoding for one client: Trifocal", our_rates, "tokens/s")
    report(f"Decoding for one client: transformers, {for_decode.dtype}", their_rates, "tokens/s")
    report_ratio("  faster by (target 2.5)", our_rates, their_rates)
    report("First token for a 1024x768 photo, 5 tiles: Trifocal", our_waits, "s")
    report(f"First token for that photo: transformers, {for_prefill.dtype}", their_waits, "s")
    report_ratio("  sooner by (target 1.2)", their_waits, our_waits)


def beams(rounds: int) -> None:
    oracle = _in_fastest_dtype(lambda oracle: _search_in_transformers(oracle, photos=1, tokens=24), 512)
    our_greedy = []
    our_beams = []
    their_beams = []
    with smolvlm_server(512) as server, ThreadPoolExecutor(BEAM_PHOTOS) as clients:
        for _ in range(rounds):
            our_greedy.append(seconds(_ask_about_photos, server, clients))
            our_beams.append(seconds(_ask_about_photos, server, clients, use_beam_search=True, n=BEAM_WIDTH))
            their_beams.append(seconds(_search_in_transformers, oracle, BEAM_PHOTOS, TOKENS))

    report(f"{BEAM_PHOTOS} photos of one tile, {TOKENS} tokens: greedy", our_greedy, "s")
    report(f"The same at beam width {BEAM_WIDTH}", our_beams, "s")
    report(f"The same beams as one batch in transformers, {oracle.dtype}", their_beams, "s")
    report_ratio("  beams over greedy (target 1.5 at most)", our_beams, our_greedy)
    report_ratio("  beams over transformers' (target under 0.5)", our_beams, their_beams)


def _in_fastest_dtype(trial: Callable[[Oracle], object], longest_edge: int) -> Oracle:
    """Return transformers in whichever of float32 and bfloat16 does the trial sooner on this processor."""
    folder = find_checkpoint(CPU_MODEL).folder
    oracles = [Oracle(folder, dtype, size={"longest_edge": longest_edge}) for dtype in (torch.float32, torch.bfloat16)]
    for oracle in oracles:
        oracle.generate(chat("Hi"), max_new_tokens=2)
    return min(oracles, key=lambda oracle: seconds(trial, oracle))


def _photo_prompt(photo: bytes) -> ChatPrompt:
    return chat(Image.open(io.BytesIO(photo)), QUESTION)


def _ask_about_photos(server: Server, clients: ThreadPoolExecutor, **settings: Any) -> None:
    bodies = [chat_body([message(new_photo(512, 384), QUESTION)], TOKENS, **settings) for _ in range(BEAM_PHOTOS)]
    for response in clients.map(lambda body: server.http.post(CHAT_ROUTE, json=body), bodies):
        assert response.json()["usage"]["completion_tokens"] == TOKENS * settings.get("n", 1)


def _search_in_transformers(oracle: Oracle, photos: int, tokens: int) -> None:
    inputs = [oracle.inputs(_photo_prompt(new_photo(512, 384))) for _ in range(photos)]
    batch = {name: torch.cat([each[name] for each in inputs]) for name in inputs[0]}
    oracle.model.generate(**batch, num_beams=BEAM_WIDTH, do_sample=False, max_new_tokens=tokens, min_new_tokens=tokens)
