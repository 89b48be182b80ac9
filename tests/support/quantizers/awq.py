"""AWQ, packed and widened by AutoAWQ."""

import sys
from importlib.util import find_spec, module_from_spec

import torch

from tests.support.quantizers import Quantized

# The package's __init__.py imports its models, which need transformers 4. So it is registered without being run.
sys.modules.setdefault("awq", module_from_spec(find_spec("awq")))

from awq.modules.linear.gemm import WQLinear_GEMM  # noqa: E402
from awq.utils.packing_utils import dequantize_gemm  # noqa: E402


def pack(weight, group_size):
    outputs, inputs = weight.shape
    groups = weight.float().view(outputs, -1, group_size)
    lowest, highest = groups.aminmax(dim=-1, keepdim=True)
    scales = ((highest - lowest) / 15).half().float()
    zeros = (-lowest / scales).round().clamp(0, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = ((codes - zeros) * scales).flatten(1)  # the packer rounds, but does not clamp
    return WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales[..., 0].T, zeros=zeros[..., 0].T)


def quantize(weights, group_size=32, modules_to_not_convert=("visual",)):
    config = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group_size, "zero_point": True}
    if modules_to_not_convert:
        config["modules_to_not_convert"] = list(modules_to_not_convert)
    quantized = Quantized(config)
    for name, weight in weights.items():
        if any(part in name for part in ["lm_head", *modules_to_not_convert]):
            continue
        size = weight.shape[1] if group_size == -1 else group_size
        layer = pack(weight, size)
        widened = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size)
        quantized.add(name, layer.state_dict(), widened.T)
    return quantized
