"""How the cost grows with the clients, the prompt and the model."""

import random
import subprocess

from bench import limits
from bench.figures import report
from bench.workload import NO_DRAFTS, QWEN2_VL_2B, TEMPLATE_TOKENS, ask_at_once, smolvlm_server, twin_folder
from tests.support.servers import Server, serving
from trifocal.cli.load_generator import Answer, elapsed_seconds, new_question


def clients_and_prompts(rounds: int) -> None:
    rates_by_clients: dict[int, list[float]] = {clients: [] for clients in (1, 4, 16, 64, 160)}
    answers_by_prompt: dict[int, list[Answer]] = {400: [], 4000: []}
    with smolvlm_server(1024, "--max-concurrent-requests=160") as server:
        for _ in range(rounds):
            for clients, rates in rates_by_clients.items():
                answers = _ask_new_questions(server, clients, words=32 - TEMPLATE_TOKENS, tokens=64)
                rates.append(clients * 64 / elapsed_seconds(answers))
            for prompt_tokens, answers in answers_by_prompt.items():
                answers += _ask_new_questions(server, 1, words=prompt_tokens - TEMPLATE_TOKENS, tokens=32)

    for clients, rates in rates_by_clients.items():
        report(f"{clients} clients, 32 tokens in and 64 out", rates, "tokens/s")
    for prompt_tokens, answers in answers_by_prompt.items():
        waits = [answer.first_token_seconds for answer in answers]
        report(f"A prompt of {prompt_tokens} tokens: first token", waits, "s")
        report("  decoding after it", [answer.decode_rate for answer in answers], "tokens/s")


def large_model(rounds: int) -> None:
    """Decode with random weights at Qwen2-VL-2B's size. The vision tower takes no part in decoding, and is small."""
    small_tower = {"depth": 1, "embed_dim": 80, "num_heads": 2, "hidden_size": QWEN2_VL_2B["hidden_size"]}
    with twin_folder(deviation=0.02, **QWEN2_VL_2B | {"vision_config": small_tower}) as folder:
        weight_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        for name, flags, step_bytes in ("16-bit", [], weight_bytes), ("int8", ["--quantize=int8"], weight_bytes / 2):
            rates = []
            bandwidth = 0.0
            with serving(folder, "--disable-grammar-support", NO_DRAFTS, *flags, stderr=subprocess.DEVNULL) as server:
                for _ in range(rounds):
                    (answer,) = _ask_new_questions(server, 1, words=4, tokens=24)
                    rates.append(answer.decode_rate)
                    bandwidth = max(bandwidth, limits.bandwidth())
            report(f"Qwen2-VL-2B's size, {name}, one client", rates, "tokens/s")
            shares = [100 * rate * step_bytes / bandwidth for rate in rates]
            report(f"  share of {bandwidth / 1e9:.3g} GB/s (target 75)", shares, "%")


def _ask_new_questions(server: Server, clients: int, words: int, tokens: int) -> list[Answer]:
    return ask_at_once(server, [new_question(random.Random(), words) for _ in range(clients)], tokens)
