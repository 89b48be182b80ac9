"""`trifocal serve` starts its shard before it imports anything slow, and tells it its flags later."""

import subprocess
import sys
import tempfile

import pytest

from trifocal.runtime import processes
from trifocal_router.model_files import Checkpoint
from trifocal_router.options import Options


@pytest.fixture
def spawned(monkeypatch, tmp_path):
    """The processes that are started as shards. Scratch folders are made in `tmp_path`."""
    started = []

    def spawn_shard(*arguments, usual=processes.spawn_shard):
        started.append(usual(*arguments))
        return started[-1]

    monkeypatch.setattr(processes, "spawn_shard", spawn_shard)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return started


def test_nothing_slow_is_imported_before_the_shard_starts():
    code = "import sys, trifocal.cli.main; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "trifocal.runtime.processes" in imported
    assert not {"numpy", "pydantic", "fastapi", "grpc", "huggingface_hub"}.intersection(imported)


def test_a_server_runs_on_its_standby(server):
    (shard,) = server.shards
    assert any(word.startswith("--standby=") for word in shard.cmdline())


def test_a_standby_that_is_not_needed_leaves_nothing(spawned, tmp_path):
    with pytest.raises(SystemExit), processes.standby_shard():
        assert list(tmp_path.iterdir())
        sys.exit("a wrong flag")
    (standby,) = spawned
    assert standby.returncode is not None and not list(tmp_path.iterdir())


def test_a_standby_exits_with_its_parent(spawned, tmp_path):
    with processes.standby_shard():
        (standby,) = spawned
        standby.communicate(timeout=60)  # which closes its standard input
        assert standby.returncode == 0 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("ranks", "is_used"), [(1, True), (2, False)])
async def test_only_the_first_lone_shard_is_the_standby(spawned, qwen, ranks, is_used):
    options = Options(device="cpu", num_shard=ranks)
    with processes.standby_shard():
        (standby,) = spawned
        for expected in is_used, False:
            async with processes.local_shards(options, Checkpoint(qwen)) as shards:
                assert len(shards) == ranks
                assert (standby in shards.values()) == expected
                assert (standby.poll() is None) == expected


def test_a_bare_import_still_gives_the_modules_of_inputs_and_outputs():
    code = "import trifocal; trifocal.outputs.RequestOutput, trifocal.inputs.TextPrompt, trifocal.sampling_params"
    subprocess.run([sys.executable, "-c", code], check=True)
