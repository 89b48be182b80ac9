"""Compares this checkout with one of another commit, over HTTP: their answers, bit for bit, and their speed."""

import argparse
import base64
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import product
from pathlib import Path
from typing import NamedTuple

from bench.figures import report, report_ratio
from bench.workload import CHAT_ROUTE, NO_DRAFTS, QUESTION, Json, ask, ask_at_once, message, new_photo
from tests.support import twins
from tests.support.pictures import encoded, picture
from tests.support.servers import Server, serving
from tests.support.videos import video_file
from trifocal.cli.load_generator import elapsed_seconds, new_question
from trifocal_router.options import CPU_MODEL

HERE = Path(__file__).parent.parent
PACKAGE_FOLDERS = [".", "proto", "telemetry", "kernels", "models", "shard", "router"]
TWIN_WRITERS = {
    "Qwen2-VL": twins.write_qwen2_vl,
    "Qwen2.5-VL": twins.write_qwen2_5_vl,
    "Qwen3-VL": twins.write_qwen3_vl,
    "InternVL": twins.write_internvl,
    "Idefics3": twins.write_idefics3,
}
SETTINGS = [
    {"temperature": 0, "top_logprobs": 5},
    {"temperature": 0.8, "seed": 1, "top_p": 0.9, "repetition_penalty": 1.3, "n": 2},
    {"temperature": 1, "seed": 2, "top_k": 30, "min_p": 0.02, "frequency_penalty": 0.5, "presence_penalty": 0.3},
    {"temperature": 1, "seed": 3, "logit_bias": {"40": 4}, "min_tokens": 9, "ignore_eos": False},
    {"temperature": 1, "seed": 4, "response_format": {"type": "json_object"}, "ignore_eos": False},
    {"use_beam_search": True, "n": 3, "top_logprobs": 2, "ignore_eos": False},
    {"use_beam_search": True, "n": 2, "repetition_penalty": 1.2, "length_penalty": 2},
]


class Case(NamedTuple):
    name: str
    model: str | Path
    flags: list[str]
    takes_video: bool = False


def server_from(checkout: Path, model: str | Path, *flags: str) -> AbstractContextManager[Server]:
    path = os.pathsep.join(str(checkout / folder) for folder in PACKAGE_FOLDERS)
    return serving(model, *flags, cwd=checkout, env=os.environ | {"PYTHONPATH": path}, stderr=subprocess.DEVNULL)


def answers(other: Path) -> bool:
    """Return whether every token and log-probability is the same, to the last bit."""
    all_same = True
    with tempfile.TemporaryDirectory() as folder:
        for case in _cases(Path(folder)):
            with ThreadPoolExecutor(2) as sides:
                asked = [sides.submit(_answers_of, checkout, case) for checkout in (HERE, other)]
            ours, theirs = (side.result() for side in asked)
            tokens = sum(len(choice["token_ids"]) for answer in ours for choice in answer["choices"])
            verdict = "identical" if ours == theirs else "DIFFERENT"
            print(f"{case.name} {' '.join(case.flags)}: {tokens} tokens, {verdict}", flush=True)
            all_same = all_same and ours == theirs
    return all_same


def _cases(folder: Path) -> Iterator[Case]:
    for name, write in TWIN_WRITERS.items():
        (folder / name).mkdir()
        twin = write(folder / name)
        precisions = ["--dtype=float32"]
        if name == "Qwen3-VL":
            precisions += ["--dtype=bfloat16", "--dtype=float16", "--quantize=int8"]
        for precision, ranks in product(precisions, [1, 2]):
            yield Case(f"{name} twin", twin, [precision, f"--num-shard={ranks}"], takes_video=name.startswith("Qwen"))
    for ranks in 1, 3:  # two cannot share its nine heads
        yield Case("SmolVLM-256M", CPU_MODEL, ["--max-pixels=262144", f"--num-shard={ranks}"])


def _answers_of(checkout: Path, case: Case) -> list[Json]:
    photos = [encoded(picture(seed, 150 + 90 * seed, 210), "JPEG") for seed in range(2)]
    questions = [message("Tell a story."), message(photos[0], QUESTION), message(*photos, "Compare them.")]
    if case.takes_video:
        video = base64.b64encode(video_file(frames=20)).decode()
        part = {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{video}"}}
        questions.append({"role": "user", "content": [part, {"type": "text", "text": "What happens?"}]})
    common = {"max_tokens": 40, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    bodies = [{"messages": [question]} | common | settings for question, settings in product(questions, SETTINGS)]

    with server_from(checkout, case.model, *case.flags) as server, ThreadPoolExecutor(8) as clients:

        def chat(body: Json) -> Json:
            reply = server.http.post(CHAT_ROUTE, json=body).raise_for_status().json()
            return {"choices": reply["choices"]}

        results = list(clients.map(chat, bodies))
        # TGI's dialect adds typical-p, processed log-probabilities, and the prompt's own.
        parameters = {"max_new_tokens": 20, "seed": 5, "typical_p": 0.8, "decoder_input_details": True}
        reply = server.http.post("/generate", json={"inputs": "Once upon a time " * 12, "parameters": parameters})
        return [*results, {"choices": [], "generated": reply.raise_for_status().json()}]


def speed(other: Path, rounds: int) -> None:
    """Both servers stay up, and take turns at each piece of work. Which goes first alternates."""
    rng = random.Random(0)

    def one_client(server: Server) -> float:
        return ask(server, [new_question(rng, 32)], 128).decode_rate

    def sixteen_clients(server: Server) -> float:
        return 16 * 128 / elapsed_seconds(ask_at_once(server, [new_question(rng, 128) for _ in range(16)], 128))

    def photo(server: Server) -> float:
        return ask(server, [message(new_photo(), QUESTION)], 1).first_token_seconds

    works = {"One client, tokens/s": one_client, "16 clients, tokens/s": sixteen_clients, "New photo, s": photo}
    their_flags = [NO_DRAFTS] if (other / "shard/trifocal_shard/speculation").is_dir() else []
    with server_from(HERE, CPU_MODEL, NO_DRAFTS) as ours, server_from(other, CPU_MODEL, *their_flags) as theirs:
        for name, work in works.items():
            figures: dict[Server, list[float]] = {ours: [], theirs: []}
            for number in range(rounds):
                for server in (ours, theirs) if number % 2 else (theirs, ours):
                    figures[server].append(work(server))
            report(f"{name}: this checkout", figures[ours])
            report(f"{name}: the other", figures[theirs])
            report_ratio(f"{name}: this over the other", figures[ours], figures[theirs])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.versus_checkout", description=__doc__)
    parser.add_argument("other", type=Path, help="the folder of the other checkout")
    parser.add_argument("parts", nargs="+", choices=["answers", "speed"])
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    other = arguments.other.resolve()
    if not (other / "trifocal").is_dir():  # or both sides would run the installed code, and always agree
        parser.error(f"{other} is not a checkout of Trifocal")
    if "speed" in arguments.parts:
        speed(other, arguments.rounds)
    if "answers" in arguments.parts and not answers(other):
        sys.exit("Some answers differ.")


if __name__ == "__main__":
    main()
