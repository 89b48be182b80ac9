"""A twin with the massive activations of a large language model, and how far its log-probabilities are off."""

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support import twins
from tests.support.engines import chat, greedy, one_by_one, running
from tests.support.oracle import Oracle
from tests.support.pictures import picture

CHANNELS = [3, 40, 41]
# The weight that makes some channels large, and those whose inputs they are.
_PLACES = {
    "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.up_proj": ["mlp.down_proj"],
}


def write_with_outliers(folder, size, has_small_weights):
    """With small weights for them, the twin computes what it does without outliers. Otherwise they rule the MLPs."""
    twins.write_qwen2_vl(folder)
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        for name, tensor in tensors.items():
            for source, readers in _PLACES.items():
                if name.endswith(f"{source}.weight") and (has_small_weights or source == "mlp.up_proj"):
                    tensor[CHANNELS] *= size
                if has_small_weights and name.removesuffix(".weight").endswith(tuple(readers)):
                    tensor[:, CHANNELS] /= size
        save_file(
            {name: tensor.clone() for name, tensor in tensors.items()}, file.with_suffix(".new"), {"format": "pt"}
        )
        file.with_suffix(".new").replace(file)
    return folder


async def mean_errors(folder):
    """Return our mean error in bfloat16 and that of transformers in bfloat16, beside transformers in float32."""
    requests = [greedy(chat(picture(seed), "What is this, and why?" * 3), 1, prompt_logprobs=0) for seed in range(3)]
    async with running(folder, dtype="bfloat16") as engine:
        ours = np.concatenate([each.prompt_logprobs for each in await one_by_one(engine, requests)])

    def scores(dtype):
        oracle = Oracle(folder, dtype)
        return np.concatenate([oracle.score(request.prompt) for request in requests])

    exact = scores(torch.float32)
    return np.abs(ours - exact).mean(), np.abs(scores(torch.bfloat16) - exact).mean()
