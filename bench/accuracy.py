"""How far SmolVLM's log-probabilities are from those of transformers in float32, on the tokens that we generate."""

import io

import numpy as np
from PIL import Image

from bench.workload import QUESTION, chat_body, message, new_photo, smolvlm_server
from tests.support.engines import chat
from tests.support.oracle import Oracle
from trifocal_models.hub import find_checkpoint
from trifocal_router.options import CPU_MODEL

TOKENS = 64


def run(rounds):
    oracle = Oracle(find_checkpoint(CPU_MODEL).folder, size={"longest_edge": 512})
    cases = [["Why is the sky blue?"], [new_photo(), QUESTION], [new_photo(300, 700), new_photo(), "Compare them."]]
    for dtype in "float32", "auto":
        differences, same = [], 0
        with smolvlm_server(512, f"--dtype={dtype}") as server:
            for parts in cases:
                body = chat_body([message(*parts)], TOKENS, logprobs=True, return_token_ids=True)
                (choice,) = server.http.post("/v1/chat/completions", json=body).json()["choices"]
                prompt = chat(*(part if isinstance(part, str) else Image.open(io.BytesIO(part)) for part in parts))
                expected = oracle.score(prompt, choice["token_ids"])[-TOKENS:]
                differences += list(
                    np.abs([entry["logprob"] for entry in choice["logprobs"]["content"]] - np.array(expected))
                )
                same += choice["token_ids"] == oracle.greedy(prompt, TOKENS, eos_token_id=None)[1]
        print(
            f"--dtype {dtype}: largest difference {max(differences):.1e}, mean {np.mean(differences):.1e}; "
            f"{same} of {len(cases)} greedy answers of {TOKENS} tokens are identical"
        )
