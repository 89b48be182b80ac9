import json
import sys

import pytest

from tests.support.servers import free_ports
from trifocal.cli import main as cli


@pytest.fixture
def bench(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["trifocal", "bench", *arguments])
        monkeypatch.setattr(cli, "start_logging", lambda *args: None)
        cli.main()
        return capsys.readouterr().out.splitlines()

    return run


def test_a_run_for_each_number_of_clients_on_work_that_no_cache_has(bench, server):
    before = server.shard_health().images_encoded
    lines = bench(f"{server.url}/v1/", "--clients=1,3", "--output-tokens=20", "--image=280x280", "--json-output")
    runs = list(map(json.loads, lines))
    assert [(run["clients"], run["output_tokens"], run["cached_tokens"]) for run in runs] == [(1, 20, 0), (3, 20, 0)]
    assert server.shard_health().images_encoded - before == 2 + 6
    for run in runs:
        assert run["tokens_per_second"] == pytest.approx(20 * run["requests_per_second"], rel=0.01)
        assert run["prompt_tokens"] > 100 + 128 and 0 < run["gap_ms_p50"] <= run["gap_ms_max"]
    assert len(bench(server.url, "--clients=1", "--output-tokens=2")) == 2


def test_a_refusal_or_a_dead_server_is_one_line(bench, server):
    with pytest.raises(SystemExit, match=r"answered 400: .*exceed the limit"):
        bench(server.url, "--output-tokens=9999")
    with pytest.raises(SystemExit, match=r"cannot use http://127\.0\.0\.1"):
        bench(f"127.0.0.1:{free_ports()}")
