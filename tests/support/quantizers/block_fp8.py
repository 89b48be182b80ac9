"""Block FP8, rounded and widened by the operations with which transformers converts weights."""

from types import SimpleNamespace

from torch.nn.functional import pad
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support.quantizers import Quantized

DECODER_ONLY = ("lm_head", "visual", "in_proj_a", "in_proj_b", "shared_expert_gate")


def quantize(weights, block=(128, 128), skip=DECODER_ONLY, skip_list="modules_to_not_convert"):
    """Leave the layers whose names have a part of `skip`, and name them under `skip_list`, as Qwen's configs do."""
    skipped = [name for name in weights if any(part in name for part in skip)]
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": list(block)}
    quantized = Quantized(config | {skip_list: [name.removesuffix(".weight") for name in skipped]})
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    for name, weight in weights.items():
        if name in skipped:
            continue
        # Both operations take only whole blocks. Zeros change no block's scale.
        rows, columns = weight.shape[-2:]
        tensors = Fp8Quantize(quantizer).convert({name: pad(weight, (0, -columns % block[1], 0, -rows % block[0]))})
        (widened,) = Fp8Dequantize(quantizer).convert(tensors)[name]
        quantized.tensors |= tensors | {name: tensors[name][..., :rows, :columns]}
        quantized.widened[name] = widened[..., :rows, :columns]
    return quantized
