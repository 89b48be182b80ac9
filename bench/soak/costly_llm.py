"""The costly cases of the Python API: two threads share one `LLM`, in a process of its own.

That process prints a line when it is ready, starts when it reads a line, and prints what happened as a line of JSON.
"""

import json
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from bench.soak.bystander import TOKENS, Bystander, warm_up
from bench.soak.costly_client import Outcome
from bench.soak.costly_inputs import digits, huge_png
from bench.workload import Json
from trifocal import LLM, SamplingParams

SECONDS = 8
_IMAGE_PROMPT = "<|vision_start|><|image_pad|><|vision_end|>What is this?"


def long_prompts() -> list[str]:
    """Give `generate` 2,000 prompts of 30,000 tokens."""
    return [digits(30_000) for _ in range(2000)]


def huge_images() -> list[Json]:
    """Give `generate` 2,000 palette PNGs of 11,000² pixels."""
    return [{"prompt": _IMAGE_PROMPT, "multi_modal_data": {"image": huge_png("P")}} for _ in range(2000)]


LLM_CASES: dict[str, Callable[[], list[Any]]] = {"llm-prompts": long_prompts, "llm-images": huge_images}


def _ask(llm: LLM, question: Json) -> str:
    llm.chat([question], SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True), use_tqdm=False)
    return "200"


def _generate(llm: LLM, prompts: list[Any], outcome: Outcome) -> None:
    """Make the costly call, and note its end under the status that HTTP would give it."""
    try:
        llm.generate(prompts, SamplingParams(max_tokens=16), use_tqdm=False)
        outcome.status = 200
    except Exception as error:
        outcome.status = 400 if isinstance(error, ValueError) else 500
        outcome.error = repr(error)
    outcome.ending = ""


def main(model: str, name: str) -> None:
    prompts = LLM_CASES[name]()
    with LLM(model, device="cpu") as llm:
        ask = partial(_ask, llm)
        warm_up(ask)
        print("ready", flush=True)
        sys.stdin.readline()

        outcome = Outcome()
        costly = threading.Thread(target=_generate, args=(llm, prompts, outcome), daemon=True)
        with Bystander(ask) as bystander:
            costly.start()
            costly.join(SECONDS)
        print(json.dumps({"outcome": asdict(outcome), "exchanges": bystander.exchanges}), flush=True)
        sys.stdin.readline()  # the shard must still be there when its restarts are counted


if __name__ == "__main__":
    main(*sys.argv[1:])
