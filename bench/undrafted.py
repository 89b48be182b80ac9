"""What speculation costs where there is nothing to draft from.

Between two servers, the machine's drift would hide a few percent. So two engine cores share one loaded model, and take
turns at every step. The router does nothing for a draft that is never made.
"""

import random
import sys
import time

import numpy as np
import torch
from llguidance import LLTokenizer

from bench.figures import report, report_ratio
from trifocal_kernels.select import tuned_kernels
from trifocal_models.loading.hub import find_checkpoint
from trifocal_models.model import Model, ModelConfig
from trifocal_models.ranks import ONE_RANK
from trifocal_models.vision.data_parallel import DataParallelEncoder
from trifocal_proto import generate_pb2 as pb
from trifocal_router.options import CPU_MODEL, Options
from trifocal_router.text.tokenizer import Tokenizer
from trifocal_shard.core import EngineCore
from trifocal_shard.execution.model_runner import ModelRunner
from trifocal_shard.speculation.cost import StepCost
from trifocal_shard.speculation.drafter import Drafter
from trifocal_shard.startup.profile_run import prefill_call, scratch_config
from trifocal_telemetry.heap import keep_heap_level

_PAGES = 200
_BATCH_ID = 1
_TOKENS = 128
_WAVES_BY_CLIENTS = {1: 4, 16: 1}  # in a round
_TOPICS = ["a lighthouse", "the sea", "an old train", "a baker", "winter", "a lost dog", "the moon", "a market"]
_PREDICTIONS = {"no prediction": b"", "a wrong prediction": sys.copyright.encode() * 20}


@torch.inference_mode()
def run(rounds: int) -> None:
    """Sample stories, which repeat little."""
    keep_heap_level()  # as a shard does
    checkpoint = find_checkpoint(CPU_MODEL)
    tokenizer = Tokenizer(checkpoint)
    model = ModelConfig(checkpoint).load(tuned_kernels(torch.device("cpu"), torch.bfloat16))
    vocabulary = LLTokenizer(tokenizer.as_json(), model.decoder.config.vocab_size)
    drafting = _new_core(model, Drafter(Options().speculate, StepCost.of(model.decoder), vocabulary))
    plain = _new_core(model, None)
    rng = random.Random(0)
    _race([drafting, plain], [_story(0, rng, tokenizer, b"")])  # which warms up

    for clients, waves in _WAVES_BY_CLIENTS.items():
        for name, prediction in _PREDICTIONS.items():
            seconds = np.zeros((rounds, 2))
            kept = 0
            for number in range(rounds * waves):
                stories = [_story(index, rng, tokenizer, prediction) for index in range(clients)]
                own_seconds, own_kept = _race([drafting, plain], stories)
                seconds[number // waves] += own_seconds
                kept += own_kept
            label = f"{clients} at once, {name}"
            report(f"{label}: tokens drafted by chance", [100 * kept / (rounds * waves * clients * _TOKENS)], "%")
            report_ratio(f"{label}: speed beside --speculate 0", seconds[:, 1].tolist(), seconds[:, 0].tolist())


def _new_core(model: Model, drafter: Drafter | None) -> EngineCore:
    encoder = DataParallelEncoder(model.tower, ONE_RANK)
    return EngineCore(ModelRunner(model.decoder, _PAGES), encoder, _PAGES, scratch_config(4096), drafter=drafter)


def _story(request_id: int, rng: random.Random, tokenizer: Tokenizer, prediction: bytes) -> pb.NewRequest:
    text = f"<|im_start|>User: Tell a long story about {rng.choice(_TOPICS)}.<end_of_utterance>\nAssistant:"
    prompt = np.array(tokenizer.encode(text), np.int32)
    return pb.NewRequest(
        id=request_id,
        prompt=prompt.tobytes(),
        position_ids=np.tile(np.arange(len(prompt), dtype=np.int32), 3).tobytes(),
        sampling=pb.Sampling(temperature=1),
        max_new_tokens=_TOKENS,
        choices=[pb.Choice(seed=rng.randrange(2**32))],
        draft_sources=pb.DraftSources(prediction=prediction),
    )


def _race(cores: list[EngineCore], requests: list[pb.NewRequest]) -> tuple[list[float], int]:
    """Return the time that each core takes to decode the requests, and how many tokens had been drafted."""
    for core in cores:
        list(core.prefill(prefill_call(requests, _BATCH_ID)))
    seconds = [0.0] * len(cores)
    kept = 0
    while busy := [index for index, core in enumerate(cores) if core.running.groups]:
        for index in busy:
            started = time.perf_counter()
            (reply,) = cores[index].decode(pb.DecodeCall(batch_id=_BATCH_ID, steps=1))
            seconds[index] += time.perf_counter() - started
            kept += sum(bool(token.drafted_from) for token in reply.tokens)
    return seconds, kept
