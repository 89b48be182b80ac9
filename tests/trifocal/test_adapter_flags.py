"""How adapters are declared, and how a bad declaration fails."""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from safetensors.numpy import load_file, save, save_file

from tests.models.test_hub import hub  # noqa: F401 (a fixture)
from tests.support.adapters import adapted
from tests.support.hub import REPO
from trifocal.cli import main
from trifocal.cli.commands import build_parser
from trifocal.cli.flags import options_from
from trifocal.runtime import launcher
from trifocal.runtime.adapter_files import find_lora_modules
from trifocal_router.options import LoraModule, Options

A = LoraModule("a", "/x")
B = LoraModule("b", "org/y=z,1")


def declared(*words):
    return options_from(build_parser().parse_args(["serve", *words])).adapters


def test_vllms_forms():
    assert declared("--lora-modules", "a=/x", "b=org/y=z,1", "--port=1") == (A, B)
    assert declared("--lora-modules", "a=/x", "--lora-modules=b=org/y=z,1") == (A, B)
    in_json = '{"name": "a=b", "path": "/x", "base_model_name": "c"}'
    assert declared("--lora-modules", in_json, "a=/x") == (LoraModule("a=b", "/x", "c"), A)


def test_tgis_forms():
    assert declared("--lora-adapters", "org/c, a=/x,org/d@v2,e=org/f@v3") == (
        LoraModule("org/c", "org/c"),
        A,
        LoraModule("org/d", "org/d", revision="v2"),
        LoraModule("e", "org/f", revision="v3"),
    )


@pytest.mark.parametrize(
    "given", [{"a": Path("/x"), "b": B.path}, ["a=/x", {"name": "b", "path": B.path}], f"a=/x b={B.path}"]
)
def test_the_forms_of_python_and_of_ray_serve(given):
    assert Options.from_text({"lora_modules": given}).adapters == (A, B)


def test_one_string_may_have_several_and_a_path_may_have_spaces():
    """As in the variable LORA_MODULES."""
    assert Options(lora_modules="a=/x c=/my runs/lr=1").adapters == (A, LoraModule("c", "/my runs/lr=1"))


def test_adapters_come_from_the_hub_at_their_revisions(hub):  # noqa: F811
    for branch in "main", "v2":
        weights = save({f"{branch}.lora_A.weight": np.ones(1)})
        hub.commit({"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": weights}, branch)
    folders = find_lora_modules(declared("--lora-modules", f"latest={REPO}", "--lora-adapters", f"{REPO}@v2"))
    tensors = {name: list(load_file(folder / "adapter_model.safetensors")) for name, folder in folders.items()}
    assert tensors == {"latest": ["main.lora_A.weight"], REPO: ["v2.lora_A.weight"]}


@pytest.fixture
def refusal_of(monkeypatch, capsys):
    """A function that gives the line with which `trifocal serve` fails, before it has looked for its model."""

    def run(*flags):
        monkeypatch.setattr(
            sys, "argv", ["trifocal", "serve", "--model-id=the/base", "--device=cpu", "--port=0", *flags]
        )
        with (
            patch.object(main, "start_logging"),
            patch.object(launcher, "find_checkpoint", side_effect=AssertionError),
            pytest.raises(SystemExit) as ended,
        ):
            main.main()
        return capsys.readouterr().err.splitlines()[-1] if ended.value.code == 2 else ended.value.code

    return run


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--lora-modules", "a=/x", "a=/y"], "two adapters named 'a'"),
        (["--lora-modules", "a=/x", "--lora-adapters", "a=/y"], "two adapters named 'a'"),
        (["--lora-modules", "the/base=/x"], "cannot be named 'the/base'"),
        (["--lora-modules", "tgi=/x"], "cannot be named 'tgi'"),
        (["--lora-modules", "/x"], "needs a name and a path for each adapter, but has '/x'"),
        (["--lora-modules", "=/x"], "needs a name and a path"),
        (["--lora-modules", '{"name": "a"'], "is not JSON"),
        (["--lora-modules", '{"name": "a", "path": 1}'], "needs a name and a path"),
        (["--lora-modules", '{"name": "a", "pth": "/x"}'], "unknown key 'pth'"),
        (["--lora-adapters", "a=/x,,b"], "--lora-adapters must list"),
        (["--lora-modules", "a=/no/such/folder"], "for the name 'a', cannot get the adapter '/no/such/folder'"),
    ],
)
def test_a_bad_declaration_is_refused_by_name(refusal_of, flags, cause):
    assert cause in refusal_of(*flags)


def test_a_folder_that_cannot_be_served_is_refused_before_the_model_is_fetched(refusal_of, qwen, tmp_path):
    assert "adapter_config.json" in refusal_of("--lora-modules", f"mine={tmp_path}")
    shutil.copytree(adapted(qwen).folders["text"], tmp_path, dirs_exist_ok=True)
    weights = tmp_path / "adapter_model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1])
    assert "'mine': cannot read" in refusal_of("--lora-modules", f"mine={tmp_path}")
    for name in "lm_head.lora_A.weight", "embed_tokens.lora_embedding_A", "mlp.experts.0.up_proj.lora_B.weight":
        save_file({name: np.ones(1)}, weights)
        assert f"'mine' has {name}, which requests cannot" in refusal_of("--lora-modules", f"mine={tmp_path}")
    weights.unlink()
    assert "has no adapter_model.safetensors" in refusal_of("--lora-modules", f"mine={tmp_path}")
    weights.write_bytes(whole)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_dora": True}))
    refusal = refusal_of("--lora-modules", f"mine={tmp_path}")
    assert "mine" in refusal and "dora" in refusal.lower()
    file.write_text("[1]")
    assert "is not a JSON object" in refusal_of("--lora-modules", f"mine={tmp_path}")
