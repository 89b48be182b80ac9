"""SmolVLM here, over HTTP, and in transformers' `generate`, in this process. The sides take turns."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from PIL import Image

from bench.figures import report, report_ratio, seconds
from bench.workload import QUESTION, ask, chat_body, message, new_photo, smolvlm_server
from tests.support.engines import chat
from tests.support.oracle import Oracle
from trifocal_models.loading.hub import find_checkpoint
from trifocal_router.options import CPU_MODEL

STORY = "Tell a long story about a lighthouse."
TOKENS = 128


class Clock:
    """A streamer for `generate`, which hands it the prompt and then each token."""

    def __init__(self):
        self.times = []

    def put(self, ids):
        self.times.append(time.perf_counter())

    def end(self):
        del self.times[0]


def at_its_best(trial, longest_edge):
    """transformers in whichever of float32 and bfloat16 does the trial sooner on this processor."""
    folder, size = find_checkpoint(CPU_MODEL).folder, {"longest_edge": longest_edge}
    oracles = [Oracle(folder, dtype, size=size) for dtype in (torch.float32, torch.bfloat16)]
    for oracle in oracles:
        oracle.generate(chat("Hi"), max_new_tokens=2)
    return min(oracles, key=lambda oracle: seconds(trial, oracle))


def photo_prompt(photo):
    return chat(Image.open(io.BytesIO(photo)), QUESTION)


def speed(rounds):
    decoder = at_its_best(lambda oracle: oracle.generate(chat(STORY), max_new_tokens=24, min_new_tokens=24), 1024)
    reader = at_its_best(lambda oracle: oracle.generate(chat(STORY * 60), max_new_tokens=1), 1024)
    our_rate, their_rate, our_wait, their_wait = [], [], [], []
    with smolvlm_server(1024) as server:
        for _ in range(rounds):
            our_rate.append(ask(server, [message(STORY)], TOKENS).decode_rate)
            decoder.generate(chat(STORY), max_new_tokens=TOKENS, min_new_tokens=TOKENS, streamer=(clock := Clock()))
            their_rate.append((TOKENS - 1) / (clock.times[-1] - clock.times[0]))

            photo = new_photo()
            our_wait.append((answer := ask(server, [message(photo, QUESTION)], 1)).first_token_seconds)
            their_wait.append(seconds(reader.generate, photo_prompt(photo), max_new_tokens=1))
            assert answer.prompt_tokens == reader.inputs(photo_prompt(photo))["input_ids"].numel()
    report("Decoding for one client: Trifocal", our_rate, "tokens/s")
    report(f"Decoding for one client: transformers, {decoder.dtype}", their_rate, "tokens/s")
    report_ratio("  faster by (target 2.5)", our_rate, their_rate)
    report("First token for a 1024x768 photo, 5 tiles: Trifocal", our_wait, "s")
    report(f"First token for that photo: transformers, {reader.dtype}", their_wait, "s")
    report_ratio("  sooner by (target 1.2)", their_wait, our_wait)


def beams(rounds):
    def ours(**settings):
        bodies = [chat_body([message(new_photo(512, 384), QUESTION)], TOKENS, **settings) for _ in range(5)]
        for response in clients.map(lambda body: server.http.post("/v1/chat/completions", json=body), bodies):
            assert response.json()["usage"]["completion_tokens"] == TOKENS * settings.get("n", 1)

    def theirs(oracle, photos, tokens):
        inputs = [oracle.inputs(photo_prompt(new_photo(512, 384))) for _ in range(photos)]
        batch = {name: torch.cat([each[name] for each in inputs]) for name in inputs[0]}
        oracle.model.generate(**batch, num_beams=3, do_sample=False, max_new_tokens=tokens, min_new_tokens=tokens)

    oracle = at_its_best(lambda oracle: theirs(oracle, 1, 24), 512)
    greedy, beam, their_beam = [], [], []
    with smolvlm_server(512) as server, ThreadPoolExecutor(5) as clients:
        for _ in range(rounds):
            greedy.append(seconds(ours))
            beam.append(seconds(ours, use_beam_search=True, n=3))
            their_beam.append(seconds(theirs, oracle, 5, TOKENS))
    report("5 photos of one tile, 128 tokens: greedy", greedy, "s")
    report("The same at beam width 3", beam, "s")
    report(f"The same beams as one batch in transformers, {oracle.dtype}", their_beam, "s")
    report_ratio("  beams over greedy (target 1.5 at most)", beam, greedy)
    report_ratio("  beams over transformers' (target under 0.5)", beam, their_beam)
