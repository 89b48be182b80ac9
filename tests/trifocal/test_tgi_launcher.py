"""How `text-generation-launcher` reads its flags. tests/router/test_clients.py starts a server with it."""

import re
import sys
import tomllib
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import pytest
from huggingface_hub import constants as hub_settings

from trifocal.cli import tgi_launcher
from trifocal_router.options import Options

ROOT = Path(__file__).parents[2]


@pytest.fixture
def launch(monkeypatch):
    """Runs the command up to where it would listen, and gives every setting that it has by then."""

    def run(words="", **environ):
        monkeypatch.setattr(sys, "argv", ["text-generation-launcher", *words.split()])
        with (
            patch.dict("os.environ", environ, clear=True),
            patch.object(tgi_launcher, "serve") as serve,
            patch.object(tgi_launcher, "start_logging") as start_logging,
        ):
            tgi_launcher.main()
        options, hostname, port, grace = serve.call_args.args
        level = start_logging.call_args.args[1]
        return asdict(options) | {"hostname": hostname, "port": port, "grace": grace, "level": level}

    return run


def test_the_defaults_are_tgis_but_for_its_model_and_its_body_limit(launch, caplog):
    assert launch() == asdict(Options()) | {
        "hostname": "0.0.0.0",
        "port": 3000,
        "grace": 90,
        "level": "INFO",
        "max_concurrent_requests": 128,
        "max_best_of": 2,
        "max_stop_sequences": 4,
        "max_top_n_tokens": 5,
        "max_client_batch_size": 4,
        "max_media_bytes": 2**30,
        "cors_allow_origin": "*",
        "prefill_logprobs": False,
        "cuda_memory_fraction": 1.0,
        "otlp_service_name": "text-generation-inference.router",
    }
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("words", "environ", "expected"),
    [
        ("--model-id=a/b -p 80 -g 5", {}, {"model_id": "a/b", "port": 80, "grace": 5}),
        ("", {"MODEL_ID": "a/b", "PORT": "80", "MAX_PIXELS": "9"}, {"model_id": "a/b", "port": 80, "max_pixels": 9}),
        ("--port 81 --max-best-of 3", {"PORT": "80", "MAX_BEST_OF": "1"}, {"port": 81, "max_best_of": 3}),
        ("", {"NUM_SHARD": "", "QUANTIZE": "", "CORS_ALLOW_ORIGIN": ""}, {"cors_allow_origin": "*"}),
        ("--max-input-length 9", {"MAX_INPUT_TOKENS": "7"}, {"max_input_tokens": 9}),
        ("", {"MAX_INPUT_LENGTH": "9", "MAX_IMAGE_FETCH_SIZE": "5"}, {"max_input_tokens": 9, "max_media_bytes": 5}),
        ("--sharded false --num-shard 2 --cuda-graphs 0", {}, {"num_shard": 1, "enforce_eager": True}),
        ("", {"SHARDED": "true", "NUM_SHARD": "2"}, {"num_shard": 2}),
        ("--enable-prefill-logprobs", {"JSON_OUTPUT": "true"}, {"prefill_logprobs": True, "json_output": True}),
        ("", {"ENABLE_PREFILL_LOGPROBS": "true"}, {"prefill_logprobs": True}),
        ("", {"PREFIX_CACHING": "0", "TRUST_REMOTE_CODE": "false", "ENV": "prod"}, {"prefix_caching": False}),
        ("--cors-allow-origin a --cors-allow-origin b", {"CORS_ALLOW_ORIGIN": "c"}, {"cors_allow_origin": "a,b"}),
        ("", {"CORS_ALLOW_ORIGIN": "c", "API_KEY": "k"}, {"cors_allow_origin": "c", "api_key": "k"}),
        ("", {"TRIFOCAL_API_KEY": "k\n"}, {"api_key": "k"}),
        ("", {"HOSTNAME": "::1", "LOG_LEVEL": "WARN,a_module=debug"}, {"hostname": "::1", "level": "WARNING"}),
        ("", {"HOSTNAME": "3f2a9c1b7d44"}, {}),
    ],
)
def test_flags_and_variables(launch, caplog, words, environ, expected):
    assert launch(words, **environ) == launch() | expected
    assert caplog.messages == []


def test_adapters_come_from_flags_or_else_from_variables(launch):
    assert launch(LORA_ADAPTERS="a/b,c=/d")["lora_adapters"] == "a/b,c=/d"
    for words, name in ("", "a"), ("--lora-modules b=/y", "b"):
        assert [module["name"] for module in launch(words, LORA_MODULES="a=/x")["lora_modules"]] == [name]


def test_models_are_kept_where_the_flag_says(launch, monkeypatch, tmp_path):
    monkeypatch.setattr(hub_settings, "HF_HUB_CACHE", "elsewhere")
    launch(f"--huggingface-hub-cache {tmp_path}")
    assert str(tmp_path) == hub_settings.HF_HUB_CACHE


def test_a_flag_that_means_nothing_here_warns(launch, caplog):
    assert launch("--trust-remote-code -e --cuda-graphs 1,2", NGROK_AUTHTOKEN="a-secret") == launch()
    warned = {message.partition(" is ignored")[0] for message in caplog.messages}
    assert warned == {"--trust-remote-code", "--env", "--cuda-graphs", "--ngrok-authtoken"}
    assert "a-secret" not in caplog.text


@pytest.mark.parametrize(
    ("words", "environ", "cause"),
    [
        ("--rope-factor 2", {}, "--rope-factor (ROPE_FACTOR) would change answers"),
        ("", {"QUANTIZE": "eetq"}, "compressed-tensors, not 'eetq'"),
        ("", {"LORA_ADAPTERS": "a/b,a/b@v2"}, "two adapters named 'a/b'"),
        ("", {"PORT": "tcp://a:80"}, "PORT='tcp://a:80' is no valid value for --port"),
        ("", {"JSON_OUTPUT": "maybe"}, "JSON_OUTPUT='maybe'"),
        ("", {"DTYPE": "int8"}, "--dtype must be one of"),
        ("", {"API_KEY": ""}, "would let everybody in"),
        ("--max-input-tokens 9 --max-total-tokens 9", {}, "must be less than --max-total-tokens"),
    ],
)
def test_a_refusal_is_one_line(launch, capsys, words, environ, cause):
    with pytest.raises(SystemExit, match="2"):
        launch(words, **environ)
    _usage, line = capsys.readouterr().err.splitlines()
    assert cause in line


def test_the_help_has_the_launchers_own_defaults(launch, capsys):
    with pytest.raises(SystemExit, match="0"):
        launch("--help", API_KEY="a-secret", COLUMNS="300")
    text = capsys.readouterr().out
    assert "The largest `best_of` on TGI's routes. From 1 to 64. Default: 2.\n" in text and "a-secret" not in text


def test_the_command_is_installed_and_its_page_names_only_its_flags():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts["text-generation-launcher"] == f"{tgi_launcher.__name__}:main"
    documented = set(re.findall(r"`(--[a-z-]+)", (ROOT / "docs/tgi.md").read_text()))
    assert documented and documented <= tgi_launcher.build_parser()._option_string_actions.keys()
