"""Downloads by the hub's real client, from a hub that moves on, fails, or is out of reach."""

import json
import shutil
import time
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.support.hub import REPO, hosting
from trifocal_models.loading.checkpoint import CheckpointError
from trifocal_models.loading.hub import find_adapter, find_checkpoint

FIRST_WEIGHTS, SECOND_WEIGHTS = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
UNNEEDED = ["trainer_state.json", "special_tokens_map.json", "vocab.json", "merges.txt"]
NEEDED = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
    FIRST_WEIGHTS,
    SECOND_WEIGHTS,
]


def model_files(version):
    contents = {name: {"name": name} for name in NEEDED + UNNEEDED}
    contents["config.json"] = {"model_type": "qwen2_vl", "architectures": ["Qwen2VLForConditionalGeneration"]}
    contents["tokenizer_config.json"] = {"added_tokens_decoder": {}}
    contents["model.safetensors.index.json"] = {"weight_map": {"a": FIRST_WEIGHTS, "b": SECOND_WEIGHTS}}
    return {name: json.dumps(content | {"version": version}).encode() for name, content in contents.items()}


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hosting() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        for variable in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN":
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's attempts
        yield hub


@contextmanager
def offline():
    with patch.object(constants, "HF_HUB_OFFLINE", True):
        yield


@pytest.mark.parametrize(
    ("failing", "status"),
    [
        ("/api/", 500),
        ("/api/", 429),
        ("/", 503),
        ("GET /acme", 403),
        (SECOND_WEIGHTS, 500),
        ("generation_config.json", 502),
    ],
)
def test_a_cached_model_survives_a_new_commit_that_cannot_be_had(hub, failing, status):
    old = hub.commit(model_files(1))
    assert find_checkpoint(REPO).sha == old
    new = hub.commit(model_files(2))

    hub.failing, hub.status = [failing], status
    checkpoint = find_checkpoint(REPO)
    assert (checkpoint.sha, files_in(checkpoint.folder)) == (old, model_files(1))
    with offline():
        assert find_checkpoint(REPO).folder == checkpoint.folder
        assert hf_hub_download(REPO, SECOND_WEIGHTS) == str(checkpoint.folder / SECOND_WEIGHTS)  # for other programs

    hub.failing = []
    checkpoint = find_checkpoint(REPO)
    assert (checkpoint.sha, files_in(checkpoint.folder)) == (new, model_files(2))
    with offline():
        assert find_checkpoint(REPO).sha == new


def test_the_log_says_that_an_earlier_commit_is_used(hub, caplog):
    old = hub.commit(model_files(1))
    find_checkpoint(REPO)
    hub.commit(model_files(2))
    hub.failing = [SECOND_WEIGHTS]
    find_checkpoint(REPO)
    assert f"Using the cached commit {old}" in caplog.text


def test_a_cached_model_survives_another_program_that_fetches_one_file(hub):
    old = hub.commit(model_files(1))
    find_checkpoint(REPO)
    hub.commit(model_files(2), "tuned")
    find_checkpoint(REPO, "tuned")
    hub.commit(model_files(3))
    hf_hub_download(REPO, "config.json")
    with offline():
        assert find_checkpoint(REPO).sha == old


def test_a_router_does_not_take_the_weights_from_its_hosts_shards(hub):
    old = hub.commit(model_files(1), "refs/pr/1")
    find_checkpoint(REPO, "refs/pr/1")
    new = hub.commit(model_files(2), "refs/pr/1")
    of_router = find_checkpoint(REPO, "refs/pr/1", ranks=None)
    assert of_router.sha == new and not list(of_router.folder.glob("*.safetensors"))
    with offline():
        assert find_checkpoint(REPO, "refs/pr/1").sha == find_checkpoint(REPO, "refs/pr/1", ranks=None).sha == old


def test_no_other_revision_stands_in_for_the_one_that_is_named(hub):
    old = hub.commit(model_files(1))
    find_checkpoint(REPO, old)
    other = hub.commit(model_files(2), "tuned")
    hf_hub_download(REPO, "config.json", revision="tuned")
    with offline():
        assert find_checkpoint(REPO, old).sha == old
        for revision in "tuned", other, "main":
            with pytest.raises(CheckpointError, match="cannot get the model"):
                find_checkpoint(REPO, revision)
    with pytest.raises(CheckpointError, match="no revision 'typo'"):
        find_checkpoint(REPO, "typo")


def test_offline_only_the_files_that_are_read_are_needed_and_each_is_named(hub, tmp_path):
    hub.commit(model_files(1))
    folder = find_checkpoint(REPO).folder
    for name in UNNEEDED:
        (folder / name).unlink()
    with offline():
        assert find_checkpoint(REPO).folder == folder
        for name in NEEDED:
            (folder / name).rename(tmp_path / name)
            with pytest.raises(CheckpointError, match=f"the cache lacks {name}$"):
                find_checkpoint(REPO)
            (tmp_path / name).rename(folder / name)


def test_offline_an_older_tokenizer_needs_its_special_tokens(hub):
    hub.commit(model_files(1) | {"tokenizer_config.json": b'{"eos_token": "a"}'})
    (find_checkpoint(REPO).folder / "special_tokens_map.json").unlink()
    with offline(), pytest.raises(CheckpointError, match=r"the cache lacks special_tokens_map\.json"):
        find_checkpoint(REPO)


def test_a_cache_that_was_filled_file_by_file_serves_offline_and_is_completed_online(hub):
    hub.commit(model_files(1))
    for name in set(NEEDED) - {"generation_config.json", SECOND_WEIGHTS}:
        hf_hub_download(REPO, name)
    with offline(), pytest.raises(CheckpointError, match=f"the cache lacks {SECOND_WEIGHTS}$"):
        find_checkpoint(REPO)
    hf_hub_download(REPO, SECOND_WEIGHTS)
    with offline():
        assert find_checkpoint(REPO).generation_config == {}  # nothing in such a cache says that there is one
    assert find_checkpoint(REPO).generation_config["version"] == 1


@pytest.mark.parametrize("failing", ["/api/", SECOND_WEIGHTS])
def test_a_first_download_that_fails_is_refused_and_then_resumed(hub, failing):
    hub.commit(model_files(1))
    hub.failing = [failing]
    with pytest.raises(CheckpointError, match="the hub did not deliver it"):
        find_checkpoint(REPO)
    hub.failing = []
    assert files_in(find_checkpoint(REPO).folder) == model_files(1)


@pytest.mark.parametrize(
    ("config", "quantize", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, None, "GPT2LMHeadModel"),
        ({"model_type": "qwen2_vl", "quantization_config": {"quant_method": "gptq", "bits": 3}}, None, "bits 3"),
        ({"model_type": "qwen2_vl"}, "awq", "--quantize awq"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_before_its_weights_come(hub, config, quantize, message):
    old = hub.commit(model_files(1))
    find_checkpoint(REPO)
    hub.commit(model_files(2) | {"config.json": json.dumps(config).encode()})
    hub.requests.clear()
    with pytest.raises(CheckpointError, match=message):
        find_checkpoint(REPO, quantize=quantize)
    assert all(request.endswith("/config.json") for request in hub.requests)
    with offline():
        assert find_checkpoint(REPO).sha == old


@pytest.mark.parametrize(
    ("index", "weights", "others"),
    [
        ("model.safetensors.index.json", ["layers-0.safetensors", "outside.safetensors"], ["model-old.safetensors"]),
        ("model.safetensors.index.json", ["model.safetensors", "mtp.safetensors"], []),
        ("pytorch_model.bin.index.json", ["pytorch_model-1.bin", "pytorch_model-2.bin"], ["inputs_stats.pth"]),
        (None, ["model.safetensors"], ["pytorch_model.bin"]),
        (None, ["pytorch_model.bin"], ["training_args.bin"]),
    ],
)
def test_the_weights_that_are_read_are_downloaded_whatever_their_names(hub, index, weights, others):
    needed = {name: content for name, content in model_files(1).items() if not name.startswith("model")}
    needed |= {name: name.encode() for name in weights}
    if index:
        needed[index] = json.dumps({"weight_map": dict(enumerate(weights))}).encode()
    hub.commit(needed | dict.fromkeys(others, b"other"))
    assert files_in(find_checkpoint(REPO).folder) == needed
    with offline():
        assert files_in(find_checkpoint(REPO).folder) == needed


def test_a_cached_adapter_survives_a_new_commit_too(hub):
    def adapter_files(version):
        return {"adapter_config.json": b'{"r": %d}' % version, "adapter_model.safetensors": b"%d" % version}

    hub.commit(adapter_files(1))
    folder = find_adapter(REPO)
    hub.commit(adapter_files(2))
    hub.failing = ["adapter_model.safetensors"]
    assert files_in(find_adapter(REPO)) == adapter_files(1)
    with offline():
        assert find_adapter(REPO) == folder
        (folder / "adapter_model.safetensors").unlink()
        with pytest.raises(CheckpointError, match=r"the cache lacks adapter_model\.safetensors"):
            find_adapter(REPO)
    hub.failing = []
    assert files_in(find_adapter(REPO)) == adapter_files(2)


def test_tgis_variable_for_the_token_works_unless_the_hubs_own_is_set(hub, monkeypatch):
    commit = hub.commit(model_files(1))
    hub.token = "secret"
    with pytest.raises(CheckpointError, match="for a private one, set HF_TOKEN"):
        find_checkpoint(REPO)
    monkeypatch.setenv("HF_API_TOKEN", "secret")
    assert find_checkpoint(REPO).sha == commit

    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.token = "newer"
    monkeypatch.setenv("HF_TOKEN", "newer")
    assert find_checkpoint(REPO).sha == commit
