"""Recurrent layers and experts at real sizes, with random weights."""

import random
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from bench import limits
from bench.figures import report, report_ratio, rotated, seconds
from bench.workload import NO_DRAFTS, Json, ask, message
from tests.support import sparse_twins
from tests.support.engines import chat
from tests.support.oracle import Oracle
from tests.support.servers import Server, serving
from tests.support.twins import weight_shapes

_PROMPT_TOKENS = 2000
_ANSWER_TOKENS = 64
_TEMPLATE_TOKENS = 13  # that the twin's chat template adds
_LETTERS = "bfgjqvxz"  # each is a token of the twin's, and no two are one
_QWEN3_5_0_8B = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "vocab_size": 248_320,
    "tie_word_embeddings": True,
    "max_position_embeddings": 32768,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
# Four layers of Qwen3.5-35B-A3B. Its head would be two thirds of their active weights, and hide the experts.
_FOUR_LAYERS = _QWEN3_5_0_8B | {
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "vocab_size": 320,
}
_EXPERTS = {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_ACTIVE_WIDTH = 9 * 512


def qwen3_5(rounds: int) -> None:
    rates = []
    shares = []
    our_waits = []
    their_waits = []
    with _served("qwen3_5", _QWEN3_5_0_8B) as (folder, server):
        step_bytes = sum(2 * shape.numel() for name, shape in weight_shapes(folder).items() if "visual" not in name)
        oracles = [Oracle(folder, dtype) for dtype in (torch.float32, torch.bfloat16)]
        for each in oracles:
            each.generate(chat("Hi"), max_new_tokens=1)
        oracle = min(oracles, key=lambda each: seconds(each.generate, chat(_new_text(256)), max_new_tokens=1))
        for _ in range(rounds):
            rates.append(ask(server, [message(_new_text(16))], _ANSWER_TOKENS).decode_rate)
            bandwidth = limits.bandwidth()
            shares.append(100 * rates[-1] * step_bytes / bandwidth)

            text = _new_text(_PROMPT_TOKENS)
            answer = ask(server, [message(text)], 1)
            assert answer.prompt_tokens == oracle.inputs(chat(text))["input_ids"].numel() == _PROMPT_TOKENS
            our_waits.append(answer.first_token_seconds)
            their_waits.append(seconds(oracle.generate, chat(text), max_new_tokens=1))

    report("Qwen3.5-0.8B's size, one client", rates, "tokens/s")
    report(f"  share of the bandwidth, last {bandwidth / 1e9:.3g} GB/s (target 70)", shares, "%")
    report(f"A prompt of {_PROMPT_TOKENS} tokens: Trifocal", our_waits, "s")
    report(f"That prompt: transformers, {oracle.dtype}", their_waits, "s")
    report_ratio("  sooner by (target 2)", their_waits, our_waits)


def experts(rounds: int) -> None:
    """Compare layers with experts to dense ones that have only the weights which a token meets."""
    with (
        _served("qwen3_5_moe", _FOUR_LAYERS | _EXPERTS) as (_, sparse),
        _served("qwen3_5", _FOUR_LAYERS | {"intermediate_size": _ACTIVE_WIDTH}) as (_, dense),
    ):
        rates: dict[Server, list[float]] = {sparse: [], dense: []}
        waits: dict[Server, list[float]] = {sparse: [], dense: []}
        for turn in range(rounds):
            for server in rotated(rates, turn):
                rates[server].append(ask(server, [message(_new_text(16))], 2 * _ANSWER_TOKENS).decode_rate)
                waits[server].append(ask(server, [message(_new_text(_PROMPT_TOKENS))], 1).first_token_seconds)

    report("4 layers of Qwen3.5-35B-A3B, one client", rates[sparse], "tokens/s")
    report("Dense layers of their active weights", rates[dense], "tokens/s")
    report_ratio("  a token's cost with experts (target 1.3 at most)", rates[dense], rates[sparse])
    report(f"A prompt of {_PROMPT_TOKENS} tokens with experts", waits[sparse], "s")
    report_ratio("  its cost beside the dense layers", waits[sparse], waits[dense])


@contextmanager
def _served(model_type: str, text: Json) -> Iterator[tuple[Path, Server]]:
    """The vision tower takes no part in these figures, and is small."""
    vision = sparse_twins.HYBRID_VISION | {"out_hidden_size": text["hidden_size"]}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sparse_twins.write_qwen3_5_settings(folder, text, vision, model_type, tie_word_embeddings=True)
        sparse_twins.save(folder, sparse_twins.random_weights(folder, 0.02, has_zero_centered_norms=True))
        with serving(folder, "--disable-grammar-support", NO_DRAFTS, stderr=subprocess.DEVNULL) as server:
            ask(server, [message(_new_text(256))], 8)  # from which the router learns the pace
            yield folder, server


def _new_text(prompt_tokens: int) -> str:
    return "".join(random.choices(_LETTERS, k=prompt_tokens - _TEMPLATE_TOKENS))
