"""GPTQ, rounded, packed and widened by GPTQModel.

Importing it patches transformers, safetensors and Triton, and PEFT imports it if it can. So the Makefile installs it
into a folder of its own, and it runs in another process, which takes seconds to start.
"""

import enum
import json
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path

import regex
import torch

from tests.support.quantizers import Quantized, activation_order

LIBRARY = Path(sys.prefix, "gptqmodel")
LAYER_SETTINGS = ["bits", "group_size", "sym", "desc_act"]  # which `dynamic` may override


def quantize(weights, bits=4, group_size=32, **settings):
    """The settings are those of the library's `GPTQConfig`."""
    settings = {"bits": bits, "group_size": group_size, "desc_act": False, "act_group_aware": False} | settings
    # As bytes, since multiprocessing would hold a file open for each tensor.
    return pickle.loads(worker().submit(quantize_in_worker, pickle.dumps(weights), settings).result())


@cache
def worker():
    return ProcessPoolExecutor(1, get_context("spawn"), initializer=expose_library)


def expose_library():
    """`regex` stands in for the library's regular expressions, whose package would need a C compiler."""
    sys.path.append(str(LIBRARY))
    regex.Flag = enum.IntFlag("Flag", {"CASELESS": regex.I, "DOTALL": regex.S, "MULTILINE": regex.M})
    sys.modules["pcre"] = regex


def quantize_in_worker(pickled_weights, settings):
    from gptqmodel import GPTQConfig

    config = GPTQConfig(offload_to_disk=False, **settings)
    quantized = Quantized(json.loads(json.dumps(config.to_dict())))  # without the library's enums
    for name, weight in pickle.loads(pickled_weights).items():
        layer = name.removesuffix(".weight")
        is_wanted = ".layers." in name or (config.lm_head and layer == "lm_head")
        if is_wanted and config.dynamic_get(layer) is not False:
            own = {key: config.dynamic_get(layer, key, getattr(config, key)) for key in LAYER_SETTINGS}
            quantized.add(name, *pack(layer, weight.float(), config, own))
    return pickle.dumps(quantized)


def pack(name, weight, config, settings):
    """Return a layer's tensors, and its weight as the library widens them."""
    from gptqmodel import GPTQConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import Quantizer
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    outputs, inputs = weight.shape
    layer = TorchLinear(in_features=inputs, out_features=outputs, **settings)
    g_idx = layer.g_idx[activation_order(name, inputs)] if settings["desc_act"] else layer.g_idx
    quantizer = Quantizer(GPTQConfig(offload_to_disk=False, act_group_aware=False, **settings))
    quantizer.configure(perchannel=True)
    scales = []
    zeros = []
    for group in g_idx.unique():
        quantizer.find_params(weight[:, g_idx == group], weight=True)
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = weight
    layer.pack_original(linear, torch.cat(scales, dim=1), torch.cat(zeros, dim=1), g_idx)

    widened = layer.float().dequantize_weight().T
    if config.format == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, config)
    return layer.half().state_dict(), widened
