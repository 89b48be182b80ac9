"""The model of a job: how a line of the output records it, and whether a rerun has the same one."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trifocal.cli.batch_job.adapters import DIGEST_CHARACTERS, adapter_digest
from trifocal.cli.errors import CommandError
from trifocal.runtime.launcher import resolve
from trifocal_router.model_files import Checkpoint, find_weight_index
from trifocal_router.options import Options

_SAMPLES_PER_FILE = 1024
_SAMPLE_BYTES = 1024


class ModelStamp(NamedTuple):
    """The fields by which a line names its model. Only the digest says whether two models are the same.

    A name does not: one folder has many paths, and a path or a branch may come to hold other weights.
    """

    model: str  # a hub id or a folder, as it was given
    model_digest: str  # of the weights, and of the adapter that is merged into them
    model_revision: str | None = None  # the commit on the hub
    lora: str | None = None

    @classmethod
    def of_model(cls, options: Options, checkpoint: Checkpoint) -> "ModelStamp":
        """Return the stamp of the model that the launcher's `resolve` has found."""
        return cls(str(options.model_id), _digest(checkpoint), checkpoint.sha, options.lora)

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> "ModelStamp | None":
        """Return None for a line from before they named their model."""
        if "model_digest" not in record:
            return None
        return cls(record["model"], record["model_digest"], record.get("model_revision"), record.get("lora"))

    def fields(self) -> dict[str, str]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def describe(self) -> str:
        revision = f" at --revision {self.model_revision}" if self.model_revision else ""
        lora = f" with --lora {self.lora}" if self.lora else ""
        return f"{self.model}{revision}{lora} (weights {self.model_digest})"


def check_same_model(options: Options, earlier: Collection[ModelStamp], output: Path) -> None:
    """Refuse to resume if `earlier` answers are from other weights than this run would load."""
    if not earlier:
        return
    now = ModelStamp.of_model(*resolve(options))
    for before in earlier:
        if before.model_digest != now.model_digest:
            raise CommandError(
                f"{output} has answers from the model {before.describe()}, and this run would ask {now.describe()}; "
                "give that model, or choose another --output"
            )


def _digest(checkpoint: Checkpoint) -> str:
    """Outputs store this, so it must stay as it is."""
    digest = hashlib.sha256()
    for path in _weight_files(checkpoint.folder):
        for sample in _samples(path):
            digest.update(sample)
    if checkpoint.adapter:
        digest.update(adapter_digest(checkpoint.adapter).encode())
    return digest.hexdigest()[:DIGEST_CHARACTERS]


def _weight_files(folder: Path) -> list[Path]:
    """Return the files that a shard loads. Others in the folder, such as an optimizer's, are no part of the model."""
    index = find_weight_index(folder, lambda name: (folder / name).exists())
    paths = [folder / name for name in index.files()] if index else []
    return [path for path in paths if path.is_file()]  # the loader says which are missing, if it needs them


def _samples(path: Path) -> Iterator[bytes]:
    """Yield evenly spaced pieces of a file. They tell a fine-tune from its base, where all of it would take minutes."""
    size = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)):
            file.seek(offset)
            yield file.read(_SAMPLE_BYTES)
