"""Finds a checkpoint by its folder or its hub id."""

import logging
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from trifocal_models.families import family_module
from trifocal_models.loading.checkpoint import ADAPTER_FILES, Checkpoint, CheckpointError

logger = logging.getLogger(__name__)

_SETTINGS = ["*.json", "*.jinja", "merges.txt"]
_WEIGHTS = ["model*.safetensors"]


def find_checkpoint(model_id: str, revision: str | None = None, ranks: int | None = 1) -> Checkpoint:
    """Download the model unless it is a folder. One that cannot be served is refused before its weights come.

    `ranks` is how many will split the weights, or None if they are not wanted.
    """
    folder = Path(model_id).expanduser()
    if folder.is_dir():
        checkpoint = Checkpoint(folder.resolve())
        _check_is_servable(checkpoint, ranks)
        return checkpoint
    try:
        folder = Path(hf_hub_download(model_id, "config.json", revision=revision)).parent
        _check_is_servable(Checkpoint(folder), ranks)
        logger.info("Fetching %s", model_id)
        files = _SETTINGS + _WEIGHTS if ranks else _SETTINGS
        snapshot_download(model_id, revision=revision, allow_patterns=files, ignore_patterns=["*/*"])
    except CheckpointError:
        raise
    except Exception as error:  # the hub's client passes on its HTTP library's errors as they are
        raise CheckpointError(f"cannot get the model {model_id!r}: {_reason(error, revision)}") from error
    return Checkpoint(folder, sha=folder.name)


def find_adapter(adapter_id: str) -> Path:
    """Return the folder of a LoRA adapter, which is downloaded unless it is one."""
    folder = Path(adapter_id).expanduser()
    if not folder.is_dir():
        try:
            folder = Path(snapshot_download(adapter_id, allow_patterns=ADAPTER_FILES))
        except Exception as error:  # as above
            raise CheckpointError(f"cannot get the adapter {adapter_id!r}: {_reason(error, None)}") from error
    return folder.resolve()


def _check_is_servable(checkpoint: Checkpoint, ranks: int | None) -> None:
    family_module(checkpoint, "processor")
    checkpoint.check_rank_count(ranks or 1)


def _reason(error: Exception, revision: str | None) -> str:
    match error:
        case HFValidationError():
            return "it is neither a folder nor a hub id"
        case GatedRepoError():
            return "it is gated; accept its terms on the hub, and set HF_TOKEN"
        case RepositoryNotFoundError():
            return "there is no such folder, and no such model on the hub (for a private one, set HF_TOKEN)"
        case RevisionNotFoundError():
            return f"it has no revision {revision!r}"
    cause = str(error.__cause__ or error).strip().partition("\n")[0]
    return f"it is not a folder, and the hub did not deliver it ({cause})"
