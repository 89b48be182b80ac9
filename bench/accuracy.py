"""How far SmolVLM's log-probabilities are from those of transformers in float32, on the tokens that we generate."""

import asyncio
import io
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from bench.workload import CHAT_ROUTE, QUESTION, chat_body, message, new_photo, smolvlm_server
from tests.support.engines import chat, greedy
from tests.support.oracle import Oracle
from tests.support.outliers import mean_errors, write_with_outliers
from tests.support.prompts import build_prompt
from trifocal_kernels.select import tuned_kernels
from trifocal_models.loading.hub import find_checkpoint
from trifocal_models.loading.quantized.config import ROUNDINGS
from trifocal_models.model import ModelConfig
from trifocal_models.ranks import ONE_RANK
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_proto import generate_pb2 as pb
from trifocal_router.generation import Generation
from trifocal_router.intake.prompt import PromptBuilder
from trifocal_router.options import CPU_MODEL, Options
from trifocal_router.scheduling.new_request import new_request
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.model_runner import ModelRunner

TOKENS = 64


def run(rounds):
    folder = find_checkpoint(CPU_MODEL).folder
    size = {"longest_edge": 512}
    oracle = Oracle(folder, size=size)
    oracle_in_bfloat16 = Oracle(folder, torch.bfloat16, size=size)
    cases = [["Why is the sky blue?"], [new_photo(), QUESTION], [new_photo(300, 700), new_photo(), "Compare them."]]
    their_errors = []
    for dtype in "float32", "auto":
        our_errors = []
        same_answers = 0
        with smolvlm_server(512, f"--dtype={dtype}") as server:
            for parts in cases:
                body = chat_body([message(*parts)], TOKENS, logprobs=True, return_token_ids=True)
                (choice,) = server.http.post(CHAT_ROUTE, json=body).json()["choices"]
                prompt = chat(*(part if isinstance(part, str) else Image.open(io.BytesIO(part)) for part in parts))
                expected = oracle.score(prompt, choice["token_ids"])[-TOKENS:]
                ours = [entry["logprob"] for entry in choice["logprobs"]["content"]]
                our_errors += list(np.abs(np.subtract(ours, expected)))
                if dtype == "auto":
                    theirs = oracle_in_bfloat16.score(prompt, choice["token_ids"])[-TOKENS:]
                    their_errors += list(np.abs(np.subtract(theirs, expected)))
                _, expected_ids, _ = oracle.greedy(prompt, TOKENS, eos_token_id=None)
                same_answers += choice["token_ids"] == expected_ids
        print(
            f"--dtype {dtype}: largest difference {max(our_errors):.1e}, mean {np.mean(our_errors):.1e}; "
            f"{same_answers} of {len(cases)} greedy answers of {TOKENS} tokens are identical"
        )
    print(f"transformers in bfloat16: largest difference {max(their_errors):.1e}, mean {np.mean(their_errors):.1e}")


def outliers(rounds):
    for size, has_small_weights in (1, True), (2**10, True), (2**13, True), (2**13, False):
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = asyncio.run(mean_errors(write_with_outliers(Path(folder), size, has_small_weights)))
        weights = "small" if has_small_weights else "usual"
        print(f"Outliers of {size} times, {weights} weights: mean difference {ours:.1e}; transformers' {theirs:.1e}")


def rounding(rounds):
    """The rounded models score the answers that the 16-bit model gives, token by token, over the whole vocabulary."""
    for model_id in CPU_MODEL, CPU_MODEL.replace("256M", "500M"):
        _compare_roundings(model_id)


def _compare_roundings(model_id):
    checkpoint = find_checkpoint(model_id)
    builder = PromptBuilder(checkpoint, Options(max_pixels=512**2))
    kernels = tuned_kernels(torch.device("cpu"), torch.bfloat16)
    plain = ModelConfig(checkpoint).load(kernels)
    rounded = {quantize: ModelConfig(checkpoint, quantize=quantize).load(kernels) for quantize in ROUNDINGS}
    questions = [QUESTION, "What colours and shapes are there, and where?", "Write a short story about it."]
    divergences = defaultdict(list)
    agreements = defaultdict(list)
    for number in range(12):
        request = greedy(chat(Image.open(io.BytesIO(new_photo())), questions[number % 3]), TOKENS)
        generation = Generation(
            build_prompt(builder, request.prompt), request.params, builder.tokenizer, builder.tokenizer.eos_token_ids
        )
        ids, expected = answer_with_logprobs(plain, generation)
        for quantize, model in rounded.items():
            _, actual = answer_with_logprobs(model, generation, forced=ids)
            divergences[quantize] += (expected.exp() * (expected - actual)).sum(-1).tolist()
            agreements[quantize] += (actual.argmax(-1) == torch.tensor(ids)).tolist()
    for quantize, values in divergences.items():
        print(
            f"{model_id}, {quantize} beside bfloat16, {len(values)} tokens about 12 images: "
            f"KL divergence {np.mean(values):.4f} on average, {np.percentile(values, 99):.3f} at the 99th percentile; "
            f"top-1 agreement {np.mean(agreements[quantize]):.1%}"
        )


@torch.inference_mode()
def answer_with_logprobs(model, generation, forced=None):
    """Return the answer's token ids and every step's log-probabilities. With `forced`, those tokens are chosen."""
    logprobs = []
    usual_logits = model.decoder.logits

    def logits(hidden):
        values = usual_logits(hidden)
        logprobs.append(values.log_softmax(-1))
        if forced:
            values[0, forced[len(logprobs) - 1]] = 1e4
        return values

    pages = 16
    encoder = DataParallelEncoder(model.tower, ONE_RANK)
    core = EngineCore(ModelRunner(model.decoder, pages), encoder, pages, pb.WarmupCall(max_batch_prefill_tokens=4096))
    pixels = [pb.Pixels(digest=image.digest, data=image.pixels.tobytes()) for _, image in generation.prompt.images]
    call = pb.PrefillCall(
        new_batch_id=1, requests=[new_request(generation, 0)], pixels=pixels, flops=1e18, idle_flops=1e18
    )
    with patch.object(model.decoder, "logits", logits):
        replies = [*core.prefill(call), *core.decode(pb.DecodeCall(batch_id=1, steps=TOKENS))]
    return [token.id for reply in replies for token in reply.tokens], torch.cat(logprobs)
