"""The command's life: how it starts, refuses and ends."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.forks import run_forked
from tests.support.servers import COMMAND, free_ports, has_ended, serving, socket_of
from trifocal.cli.serve import watch_for_sigterm
from trifocal.runtime.launcher import resolve
from trifocal_router.options import CPU_MODEL, Options


def refusal_of(*flags):
    return last_line(run_forked([*COMMAND, "serve", *flags]))


def last_line(result):
    assert result.returncode != 0 and "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_it_listens_on_loopback_and_its_suggestion_works(server):
    assert server.url.startswith("http://127.0.0.1:")
    url, body = server.suggestion.split()[1], server.suggestion.split("'")[3]
    assert httpx.post(url, content=body).raise_for_status().json()["choices"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
@pytest.mark.slow
def test_nothing_is_left_behind(qwen, how):
    request = {"messages": [{"role": "user", "content": "Go"}], "n": 16, "ignore_eos": True, "stream": True}
    with (
        serving(qwen, "--graceful-termination-timeout=0", stderr=subprocess.PIPE) as server,
        server.stream("/v1/chat/completions", request) as events,
    ):
        next(events)
        scratch = Path(socket_of(shard := server.shard)).parent
        server.process.send_signal(how)
        if how != signal.SIGKILL:
            assert "shut down" in list(events)[-2]["error"]["message"]
            assert server.process.wait() == 0
        assert has_ended(shard)
        assert not scratch.exists()
        assert "Traceback" not in server.process.stderr.read()


@pytest.mark.parametrize("signals", [1, 2])
async def test_a_second_sigterm_stops_at_once_however_soon_it_comes(signals):
    task = asyncio.create_task(asyncio.Event().wait())
    signalled = watch_for_sigterm(task)
    try:
        for _ in range(signals):
            signal.raise_signal(signal.SIGTERM)
        await signalled
        assert task.cancelling() == signals - 1
    finally:
        asyncio.get_running_loop().remove_signal_handler(signal.SIGTERM)
        task.cancel()


def test_health_is_503_until_ready_and_a_signal_ends_the_wait(qwen):
    port = free_ports()
    with subprocess.Popen([*COMMAND, "serve", f"--model-id={qwen}", f"--port={port}", "--device=cpu"]) as process:
        try:
            # Only once it runs its own program: until then its parent waits for it.
            while not (
                shards := [c for c in psutil.Process(process.pid).children() if "trifocal_shard" in c.cmdline()]
            ):
                assert process.poll() is None
                time.sleep(0.01)
            shards[0].suspend()
            while True:
                with suppress(httpx.ConnectError):  # the shard starts before the port is open
                    assert httpx.get(f"http://127.0.0.1:{port}/health", timeout=60).status_code == 503
                    break
                assert process.poll() is None
                time.sleep(0.05)
        finally:
            process.terminate()
    assert process.returncode == 0 and has_ended(shards[0])


def test_a_model_that_cannot_be_had_is_one_clear_line():
    command = [*COMMAND, "serve", "--port=0", "--model-id=nobody/nothing"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert last_line(result).startswith("trifocal: cannot get the model 'nobody/nothing'")


def test_refusals_are_one_clear_line(qwen, tmp_path):
    assert "neither a folder nor a hub id" in refusal_of("--port=0", "--model-id=./no/such/folder")
    assert "has no config.json" in refusal_of("--port=0", f"--model-id={tmp_path}")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}))
    assert "the architecture GPT2LMHeadModel" in refusal_of("--port=0", f"--model-id={tmp_path}")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in refusal_of(f"--model-id={qwen}", f"--port={taken.getsockname()[1]}")
    assert "the counts that can are 1, 2, 4" in refusal_of("--port=0", f"--model-id={qwen}", "--num-shard=3")
    assert "--max-pixels must be an integer from 1" in refusal_of("--max-pixels=0")
    assert "context of 4096" in refusal_of("--port=0", f"--model-id={qwen}", "--max-total-tokens=5000")
    shutil.copytree(qwen, tmp_path / "broken", ignore=shutil.ignore_patterns("model*"))
    assert "model.safetensors" in refusal_of("--port=0", f"--model-id={tmp_path / 'broken'}")


def test_a_first_try_on_a_cpu_is_small():
    first_try, _ = resolve(Options(device="cpu"))
    assert (first_try.model_id, first_try.max_pixels) == (CPU_MODEL, 1024**2)
    assert resolve(Options(device="cpu", model_id=CPU_MODEL))[0].max_pixels is None
