"""An adapter's `adapter_config.json`, and the settings in it that cannot be followed."""

from pathlib import Path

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


def read_adapter_config(folder: Path) -> Json:
    config = read_json(folder / "adapter_config.json")
    if not config:
        raise CheckpointError(f"{folder} has no adapter_config.json")
    refused = [name for name in _UNSUPPORTED if config.get(name)]
    if config.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        refused.append(f"init_lora_weights {config['init_lora_weights']!r}")
    if config.get("peft_type") != "LORA":
        refused = [f"peft_type {config.get('peft_type')!r}"]
    if refused:
        raise CheckpointError(f"an adapter with {refused[0]} is not supported; merge it with PEFT and serve the result")
    return config


def check_lora_module(name: str, folder: Path) -> None:
    """Refuse an adapter that requests cannot choose, as far as its config tells."""
    try:
        config = read_adapter_config(folder)
    except CheckpointError as error:
        raise CheckpointError(f"the adapter {name!r}: {error}") from error
    refused = [setting for setting in _ONLY_MERGED if config.get(setting)]
    if config.get("bias", "none") != "none":
        refused.append(f"bias {config['bias']!r}")
    if refused:
        raise only_merged(name, refused[0])


def only_merged(name: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"the adapter {name!r} has {what}, which requests cannot choose; --lora merges such an adapter for all of them"
    )
