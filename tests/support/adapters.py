"""LoRA adapters for a twin, which PEFT writes, and PEFT's models with them as the oracles."""

import warnings
from functools import cache

import torch
from peft import LoraConfig, get_peft_model

from tests.support.oracle import Oracle


def in_tower(name):
    return "visual" in name or "vision" in name


# By name: which linear layers each changes, and its settings.
ADAPTERS = {
    "text": (lambda name: not in_tower(name) and name.endswith(("v_proj", "down_proj", "out_proj")), {"r": 4}),
    "both": (lambda name: name != "lm_head", {"r": 11, "use_rslora": True, "lora_alpha": 3}),
    "tower": (in_tower, {"r": 2}),
}
NAMES = [None, *ADAPTERS]  # None is the base model


def add_adapter(oracle, folder, is_target, seed=0, **settings):
    """Give the oracle an adapter that has moved far from its start, and save it."""
    layers = [name for name, layer in oracle.model.named_modules() if isinstance(layer, torch.nn.Linear)]
    config = LoraConfig(**{"target_modules": list(filter(is_target, layers)), "lora_alpha": 6} | settings)
    torch.manual_seed(seed)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", UserWarning)  # that the twin is not on the hub
        oracle.model = get_peft_model(oracle.model, config).eval()
        for parameter in oracle.model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) * 0.04
        oracle.model.save_pretrained(folder)
    return folder


class Adapted:
    """A base model with `ADAPTERS`. `change_base` is called with each oracle's model before it gets its adapter."""

    def __init__(self, base, folder, change_base=lambda model: None):
        self.base = base
        self.oracles = {name: Oracle(base) for name in NAMES}
        for oracle in self.oracles.values():
            change_base(oracle.model)
        self.folders = {
            name: add_adapter(self.oracles[name], folder / name, is_target, seed, **settings)
            for seed, (name, (is_target, settings)) in enumerate(ADAPTERS.items())
        }
        self.flag = ["--lora-modules", *(f"{name}={path}" for name, path in self.folders.items())]


@cache
def adapted(base):
    """Return a twin's adapters, which are written beside it once."""
    return Adapted(base, base.with_name(f"{base.name}-adapters"))
