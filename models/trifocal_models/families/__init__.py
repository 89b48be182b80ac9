"""The table of model families. Each is a package with a torch-free `processor` and a torch `model` module."""

from importlib import import_module
from types import ModuleType
from typing import Literal

from trifocal_models.loading.checkpoint import Checkpoint, CheckpointError

FAMILIES = {  # from `model_type` in config.json to the folder here
    "idefics3": "idefics3",
    "internvl": "internvl",
    "internvl_chat": "internvl",
    "qwen2_vl": "qwen2_vl",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5",
    "smolvlm": "smolvlm",
}


def family_module(checkpoint: Checkpoint, half: Literal["processor", "model"]) -> ModuleType:
    """Import one half of the checkpoint's family, or say why the checkpoint cannot be served."""
    config = checkpoint.config
    if config.get("model_type") not in FAMILIES:
        architecture = ", ".join(config.get("architectures") or ["unnamed"])
        raise CheckpointError(
            f"the architecture {architecture} (model_type {config.get('model_type')!r}) is not supported; "
            f"the supported model types are {', '.join(FAMILIES)}"
        )
    package = f"{__name__}.{FAMILIES[config['model_type']]}"
    import_module(f"{package}.processor").Processor.check(checkpoint)
    return import_module(f"{package}.{half}")
