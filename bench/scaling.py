"""How the cost grows with the clients, the prompt and the model."""

import random
import subprocess
import tempfile
from pathlib import Path

from bench import limits
from bench.figures import report
from bench.gpu_check import QWEN2_VL_2B
from bench.versus_peers import TEMPLATE_TOKENS
from bench.workload import ask_at_once, smolvlm_server
from tests.support import twins
from tests.support.servers import serving
from trifocal.cli.load_generator import new_question, seconds_for


def ask_all(server, clients, words, tokens):
    return ask_at_once(server, [new_question(random.Random(), words) for _ in range(clients)], tokens)


def clients_and_prompts(rounds):
    rates, prompts = {clients: [] for clients in (1, 4, 16, 64, 160)}, {400: [], 4000: []}
    with smolvlm_server(1024, "--max-concurrent-requests=160") as server:
        for _ in range(rounds):
            for clients, values in rates.items():
                values.append(clients * 64 / seconds_for(ask_all(server, clients, 32 - TEMPLATE_TOKENS, 64)))
            for tokens, answers in prompts.items():
                answers += ask_all(server, 1, tokens - TEMPLATE_TOKENS, 32)
    for clients, values in rates.items():
        report(f"{clients} clients, 32 tokens in and 64 out", values, "tokens/s")
    for tokens, answers in prompts.items():
        report(f"A prompt of {tokens} tokens: first token", [answer.first_token_seconds for answer in answers], "s")
        report("  decoding after it", [answer.decode_rate for answer in answers], "tokens/s")


def large_model(rounds):
    """Random weights at Qwen2-VL-2B's size. The tower takes no part in decoding, and is small."""
    sizes = {name: value for name, value in QWEN2_VL_2B.items() if name != "vision_config"}
    sizes["vision_config"] = {"depth": 1, "embed_dim": 80, "num_heads": 2, "hidden_size": sizes["hidden_size"]}
    with tempfile.TemporaryDirectory() as folder:
        twins.write_qwen2_vl(Path(folder), deviation=0.02, **sizes)
        weights = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
        for name, flags, step_bytes in ("16-bit", [], weights), ("int8", ["--quantize=int8"], weights / 2):
            with serving(folder, "--disable-grammar-support", *flags, stderr=subprocess.DEVNULL) as server:
                pairs = [(ask_all(server, 1, 4, 24)[0].decode_rate, limits.bandwidth()) for _ in range(rounds)]
            report(f"Qwen2-VL-2B's size, {name}, one client", [rate for rate, _ in pairs], "tokens/s")
            best = max(bandwidth for _, bandwidth in pairs)
            report(
                f"  share of {best / 1e9:.3g} GB/s (target 75)", [100 * r * step_bytes / best for r, _ in pairs], "%"
            )
