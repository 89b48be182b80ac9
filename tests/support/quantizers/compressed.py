"""compressed-tensors' formats. The library matches the targets, chooses the format, packs and writes the config."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams
from torch.nn.functional import max_pool2d

from tests.support.quantizers import Quantized, activation_order

DECODER_ONLY = ("lm_head", "re:.*visual", "re:.*vision_model", "re:.*connector")


def scheme(targets=("Linear",), activations=None, **weights):
    """Return one of `config_groups`. The keywords are those of the library's `QuantizationArgs`."""
    return {"targets": list(targets), "weights": weights, "input_activations": activations}


W4A16 = scheme(num_bits=4, strategy="group", group_size=32)


def module_tree(weights):
    """Return a module that has a linear layer under each weight's name."""
    root = torch.nn.Module()
    for name, weight in weights.items():
        *path, leaf = name.removesuffix(".weight").split(".")
        parent = root
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = parent.get_submodule(part)
        linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        linear.weight = torch.nn.Parameter(weight, requires_grad=False)
        parent.add_module(leaf, linear)
    return root


def calibrate(name, layer):
    """Do an observer's work: fill the scales and zero points that the library has made, from the weights' ranges."""
    args = layer.quantization_scheme.weights
    weight = layer.weight.float()
    outputs, inputs = weight.shape
    if hasattr(layer, "weight_g_idx"):
        layer.weight_g_idx.copy_(activation_order(name, inputs) // args.group_size)
        weight = weight[:, layer.weight_g_idx.argsort()]
    windows = {"tensor": (outputs, inputs), "channel": (1, inputs), "group": (1, args.group_size)}
    window = windows.get(args.strategy, args.block_structure)
    highest = max_pool2d(weight[None], window, ceil_mode=True)[0]
    lowest = -max_pool2d(-weight[None], window, ceil_mode=True)[0]
    scale, zero_point = calculate_qparams(lowest, highest, args)
    layer.weight_scale.copy_(scale.view_as(layer.weight_scale))
    layer.weight_zero_point.copy_(zero_point.view_as(layer.weight_zero_point))
    if hasattr(layer, "input_scale"):
        layer.input_scale.fill_(0.37)


def widen(layer):
    """With float32 scales, the library multiplies in float32."""
    own = layer.quantization_scheme
    tensors = dict(layer.state_dict(), weight_scale=layer.weight_scale.float())
    if own.weights.strategy == "block":  # whose size `decompress` would guess from the shapes, wrongly for a short one
        return dequantize(tensors["weight"], tensors["weight_scale"], args=own.weights)
    return BaseCompressor.get_value_from_registry(own.format).decompress(tensors, own)["weight"]


def compress(model, schemes, ignore):
    """Quantise a model in place. Return its quantised layers by name, and the compressor that writes its config."""
    groups = {f"group_{index}": each for index, each in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore), show_progress=False)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "quantization_scheme")}
    with torch.no_grad():
        for name, layer in layers.items():
            calibrate(name, layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return layers, compressor


def quantize(weights, schemes=(W4A16,), ignore=DECODER_ONLY):
    layers, compressor = compress(module_tree(weights), schemes, ignore)
    with TemporaryDirectory() as folder:
        compressor.update_config(folder)
        quantized = Quantized(json.loads(Path(folder, "config.json").read_text())["quantization_config"])
    for name, layer in layers.items():
        quantized.add(f"{name}.weight", layer.state_dict(), widen(layer))
    return quantized


def save_pretrained(model, folder, schemes=(W4A16,), ignore=DECODER_ONLY):
    """Quantise one of transformers' models, and have it save itself. Return the widened weights by their layers."""
    layers, compressor = compress(model, schemes, ignore)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return {name: widen(layer) for name, layer in layers.items()}
