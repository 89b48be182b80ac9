"""Reads the hub client's cache, which has a snapshot for each commit, and a ref from each branch or tag to one."""

import os
import secrets
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from huggingface_hub import constants, get_cached_repo_tree
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

from trifocal_models.loading.checkpoint import ADAPTER_FILES, read_json
from trifocal_models.loading.weight_index import find_weight_index

_TEMPLATE_FILES = ["chat_template.json", "chat_template.jinja"]  # of which the first that exists is read


class Snapshot:
    """What the cache has of one commit. It may be any part of the commit's files, or none."""

    def __init__(self, repo_id: str, folder: Path) -> None:
        self._repo_id = repo_id
        self.folder = folder
        self.commit = folder.name

    @cached_property
    def listing(self) -> set[str] | None:
        """Return the names of the commit's files on the hub, or None if the cache has no record of them."""
        try:
            return {file.path for file in get_cached_repo_tree(self._repo_id, revision=self.commit)}
        except CachedRepoTreeNotFoundError:
            return None

    def missing_settings(self) -> list[str]:
        """Return the files that a router reads, and that the snapshot lacks."""
        required = ["config.json", "tokenizer_config.json"]
        if self._exists("vocab.json") and not self._exists("tokenizer.json"):
            required += ["vocab.json", "merges.txt"]
        else:
            required.append("tokenizer.json")
        optional = ["generation_config.json", "processor_config.json"]
        tokenizer_config = read_json(self.folder / "tokenizer_config.json")
        if tokenizer_config and "added_tokens_decoder" not in tokenizer_config:
            optional.append("special_tokens_map.json")

        nested = read_json(self.folder / "processor_config.json")
        if not nested.get("chat_template"):
            optional += [name for name in _TEMPLATE_FILES if self._exists(name)][:1]
        if not nested.get("image_processor"):
            required.append("preprocessor_config.json")
        if not nested.get("video_processor"):
            optional.append("video_preprocessor_config.json")
        return self._missing(required + [name for name in optional if self._exists(name)])

    def missing_model(self) -> list[str]:
        """Return the files that a router or a shard reads, and that the snapshot lacks."""
        index = find_weight_index(self.folder, self._exists)
        weights = sorted({index.name, *index.files()}) if index else ["model.safetensors"]
        return self.missing_settings() + self._missing(weights)

    def missing_adapter(self) -> list[str]:
        return self._missing(ADAPTER_FILES)

    def _exists(self, name: str) -> bool:
        """Return whether the commit is known to have a file."""
        return name in (self.listing or ()) or (self.folder / name).exists()

    def _missing(self, names: list[str]) -> list[str]:
        """A file that the commit itself lacks does not count: what reads it will say more about that."""
        absent = [name for name in names if not (self.folder / name).exists()]
        return [name for name in absent if self.listing is None or name in self.listing]


class CachedRevision:
    """What the cache has of a repository's branch, tag or commit."""

    def __init__(self, repo_id: str, revision: str | None) -> None:
        self._repo_id = repo_id
        self._name = revision or constants.DEFAULT_REVISION
        self._is_commit = bool(REGEX_COMMIT_HASH.fullmatch(self._name))
        self._folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model")).expanduser()
        self._ref = self._folder / "refs" / self._name

    def snapshot(self, commit: str) -> Snapshot:
        return Snapshot(self._repo_id, (self._folder / "snapshots" / commit).resolve())

    def current(self) -> Snapshot | None:
        """Return the snapshot that the revision stands for when the hub cannot be asked."""
        if self._is_commit:
            return self.snapshot(self._name)
        return self.snapshot(self._ref.read_text().strip()) if self._ref.is_file() else None

    def earlier(self) -> list[Snapshot]:
        """Return the snapshots that the main branch may have left behind, the latest download first.

        Any program that fetches one file moves a branch's ref. Other revisions get none, since theirs cannot be told
        from the main branch's.
        """
        if self._name != constants.DEFAULT_REVISION:
            return []
        named = {ref.read_text().strip() for ref in self._folder.glob("refs/**/*") if ref.is_file()}
        folders = sorted(self._folder.glob("snapshots/*"), key=os.path.getmtime, reverse=True)
        return [self.snapshot(folder.name) for folder in folders if folder.name not in named]

    def move_to(self, snapshot: Snapshot) -> None:
        """Point the revision's ref at a snapshot. Other ranks may be reading the ref, so it is replaced whole."""
        current = self.current()
        if current and current.commit == snapshot.commit:
            return
        with suppress(OSError):  # a cache may be read-only
            self._ref.parent.mkdir(parents=True, exist_ok=True)
            new_ref = self._folder / f"{secrets.token_hex(8)}.incomplete"
            new_ref.write_text(snapshot.commit)
            new_ref.replace(self._ref)
