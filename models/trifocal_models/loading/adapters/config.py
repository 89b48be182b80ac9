"""What can be told of an adapter with no model: its `adapter_config.json`, and the names of its tensors."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open

from trifocal_models.loading.checkpoint import CheckpointError, Json, read_json

_UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_ONLY_MERGED = "use_dora", "modules_to_save", "lora_bias"
# Other initialisations, such as PiSSA, also change the base weights.
_PLAIN_INITIALIZATIONS = True, False, "gaussian", "eva", "orthogonal"
_FACTOR = re.compile(r"\.lora_[AB](\.default)?\.weight$")
# Only linear layers inside the decoder and the tower can be changed for some rows and not for others.
_SAME_FOR_ALL_ROWS = re.compile(r"\b(lm_head|experts)\.")


def read_adapter_config(folder: Path) -> Json:
    config = read_json(folder / "adapter_config.json")
    if not config:
        raise CheckpointError(f"{folder} has no adapter_config.json")
    if not isinstance(config, dict):
        raise CheckpointError(f"the adapter_config.json in {folder} is not a JSON object")
    refused = [name for name in _UNSUPPORTED if config.get(name)]
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        refused.append(f"init_lora_weights {config['init_lora_weights']!r}")
    if config.get("peft_type") != "LORA":
        refused = [f"peft_type {config.get('peft_type')!r}"]
    if refused:
        raise CheckpointError(f"an adapter with {refused[0]} is not supported; merge it with PEFT and serve the result")
    return config


def weights_file(folder: Path) -> Path:
    file = folder / "adapter_model.safetensors"
    if not file.exists():
        raise CheckpointError(f"{folder} has no {file.name}; a .bin file is not read, so save it as safetensors")
    return file


def check_lora_module(name: str, folder: Path) -> None:
    """Refuse an adapter that requests cannot choose, on any model."""
    with naming_adapter(name):
        config = read_adapter_config(folder)
        tensors = _tensor_names(weights_file(folder))
    refused = [setting for setting in _ONLY_MERGED if config.get(setting)]
    if config.get("bias", "none") != "none":
        refused.append(f"bias {config['bias']!r}")
    refused += [tensor for tensor in tensors if not _FACTOR.search(tensor) or _SAME_FOR_ALL_ROWS.search(tensor)]
    if refused:
        raise CheckpointError(
            f"the adapter {name!r} has {refused[0]}, which requests cannot choose; --lora merges such an adapter for "
            "all of them"
        )


@contextmanager
def naming_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"the adapter {name!r}: {error}") from error


def _tensor_names(file: Path) -> list[str]:
    try:
        with safe_open(file, framework="numpy") as tensors:
            return tensors.keys()
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {file}, which may be cut short or a pointer of Git LFS: {error}") from error
