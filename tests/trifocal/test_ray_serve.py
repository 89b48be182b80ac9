"""Two replicas on a local Ray cluster."""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import grpc
import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.adapters import adapted
from tests.support.pictures import data_uri, picture
from tests.support.servers import free_ports, has_ended, is_shard, pages_in_use, shard_health, socket_of
from trifocal_router.request import RawPrompt
from trifocal_telemetry.cores import usable_cores

pytestmark = pytest.mark.slow

CLUSTER = """
import sys, time, ray
from ray import serve
from trifocal.ray_serve import build_app
model, port, scratch, adapters = sys.argv[1:]
ray.init(address="local", num_cpus=4, include_dashboard=False, object_store_memory=200 << 20, _temp_dir=scratch)
serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
settings = dict(model_id=model, device="cpu", dtype="float32", max_concurrent_requests="2", lora_modules=adapters)
serve.run(build_app(settings | {"num_replicas": "2"}))
assert serve.status().applications["default"].deployments.keys() == {"engine", "gateway"}
print("running", file=open(f"{scratch}/ready", "w"))
if sys.stdin.readline():
    serve.run_many([serve.RunTarget(build_app(settings), name="default")], wait_for_applications_running=False,
                   wait_for_ingress_deployment_creation=False)
    while "STOPPING" not in serve.status().applications["default"].deployments["engine"].replica_states:
        time.sleep(0.2)
    print("stopping", file=open(f"{scratch}/stopping", "w"))
sys.stdin.read()
serve.shutdown()
ray.shutdown()
"""
ENDLESS = {"ignore_eos": True, "stream": True, "n": 64, "max_tokens": 3500}


class Cluster:
    def __init__(self, process, port, home):
        self.process = process
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300)
        self.home = home

    def wait_for(self, state):
        while not Path(self.home, state).exists():
            assert self.process.poll() is None
            time.sleep(0.2)

    def metric(self, *names):
        """Return the sum of these metrics in one scrape, by replica."""
        self.http.get("/metrics")  # waits out the reports that were already on their way
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = {family.name: family.samples for family in families}
        sums = Counter()
        for name in names:
            for sample in samples[name]:
                sums[sample.labels.get("replica")] += sample.value
        return sums

    def shards(self):
        return [child for child in self.process.children(recursive=True) if is_shard(child)]

    def ask(self, seed, text="What?"):
        return self.http.post("/v1/chat/completions", json=question(seed, text)).raise_for_status().json()

    def stream(self, seed):
        return self.http.stream("POST", "/v1/chat/completions", json=question(seed) | ENDLESS)


def question(seed, text="What?"):
    content = [
        {"type": "image_url", "image_url": {"url": data_uri(picture(seed, 280, 280))}},
        {"type": "text", "text": text},
    ]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 8, "temperature": 0}


def is_ready(shard):
    with suppress(grpc.RpcError):
        return shard_health(socket_of(shard)) is not None
    return False


def scratch_folder(shard):
    """Return the folder of a shard's socket. It stays behind if Ray has to kill the shard."""
    return Path(socket_of(shard)).parent


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def cluster(qwen):
    port = free_ports()
    with tempfile.TemporaryDirectory() as home:  # short, because Ray puts sockets in it
        # Ray stays on loopback. Without a cluster file in its home, it would ask cloud metadata services where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        variables = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        environment = {"XDG_CACHE_HOME": str(Path.home() / ".cache")} | dict(os.environ) | variables
        environment.pop("OMP_NUM_THREADS", None)
        _, *adapters = adapted(qwen).flag
        with psutil.Popen(
            [sys.executable, "-c", CLUSTER, qwen, str(port), home, " ".join(adapters)],
            stdin=subprocess.PIPE,
            env=environment,
        ) as process:
            running = Cluster(process, port, home)
            running.wait_for("ready")
            yield running
            shards = running.shards()
            folders = [scratch_folder(shard) for shard in shards]
        assert all(map(has_ended, shards))
        assert not any(folder.exists() for folder in folders)


def test_a_request_chooses_an_adapter(cluster, qwen):
    body = {"prompt": "Hi", "model": "both", "max_tokens": 4, "temperature": 0, "logprobs": 0}
    (choice,) = cluster.http.post("/v1/completions", json=body).json()["choices"]
    _, _, expected = adapted(qwen).oracles["both"].greedy(RawPrompt("Hi"), 4)
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    assert cluster.http.post("/v1/completions", json=body | {"model": "txet"}).status_code == 404


def test_the_routes_are_the_servers(cluster, server):
    assert cluster.ask(100)["choices"] == server.http.post("/v1/chat/completions", json=question(100)).json()["choices"]
    for route, body in [
        ("/generate_stream", {"inputs": "Hi", "parameters": {"max_new_tokens": 9}}),
        ("/generate", {"inputs": ""}),
    ]:
        ours, theirs = (http.post(route, json=body) for http in (cluster.http, server.http))
        assert (ours.status_code, ours.headers["content-type"], ours.text) == (
            theirs.status_code,
            theirs.headers["content-type"],
            theirs.text,
        )
    assert cluster.http.get("/health").status_code == 200


def test_each_scrape_has_every_replicas_counts(cluster):
    before = cluster.metric("tgi_request_count")
    assert len(before) == 2
    for count in range(1, 5):
        cluster.ask(200 + count)
        after = cluster.metric("tgi_request_count")
        assert after.keys() == before.keys() and sum(after.values()) == sum(before.values()) + count


def test_follow_up_questions_go_to_the_replica_that_has_the_image(cluster):
    before = [shard_health(socket_of(shard)).images_encoded for shard in cluster.shards()]
    for seed in range(8):
        assert cached(cluster.ask(seed)) == 0
        time.sleep(0.3)  # Ray takes a moment to spread the news
    time.sleep(2)
    assert all(cached(cluster.ask(seed, "And why?")) >= 96 for seed in range(8))
    encoded = [
        shard_health(socket_of(shard)).images_encoded - count
        for shard, count in zip(cluster.shards(), before, strict=True)
    ]
    assert sum(encoded) == 8 and min(encoded) > 0


def test_a_full_replica_is_passed_over_and_a_disconnect_cancels(cluster):
    cluster.ask(20)
    time.sleep(2)
    with cluster.stream(20) as first, cluster.stream(20) as second:
        lines = [response.iter_lines() for response in (first, second)]
        assert all(next(each).startswith("data: ") for each in lines)
        assert cached(cluster.ask(20, "And why?")) == 0
    assert [pages_in_use(socket_of(shard)) for shard in cluster.shards()] == [0, 0]


@pytest.mark.parametrize("victim", ["shard", "replica"])
def test_service_goes_on_when_one_is_killed(cluster, victim):
    expected = [cluster.ask(seed)["choices"] for seed in range(8)]
    shard = cluster.shards()[0]
    (shard if victim == "shard" else shard.parent()).kill()
    assert [cluster.ask(seed)["choices"] for seed in range(8)] == expected
    deadline = time.monotonic() + 120
    while sum(map(is_ready, set(cluster.shards()) - {shard})) < 2:
        assert time.monotonic() < deadline, "Ray did not replace it"
        time.sleep(0.5)
    time.sleep(3)  # for Ray to start sending it requests


def test_streams_outlast_a_scaling_down_and_a_lone_replica_takes_every_core(cluster):
    """This leaves one replica, so it comes last."""
    cores = min(usable_cores(), 4)
    old_shards = cluster.shards()
    old_replicas = [shard.parent() for shard in old_shards]
    old_folders = [scratch_folder(shard) for shard in old_shards]
    assert [shard.environ()["OMP_NUM_THREADS"] for shard in old_shards] == [str(max(1, cores // 2))] * 2

    body = {"prompt": "Hi", "ignore_eos": True, "stream": True, "max_tokens": 1200}
    with ExitStack() as responses:
        with ExitStack() as pause:
            for shard in old_shards:  # so that no stream ends early
                shard.suspend()
                pause.callback(shard.resume)
            streams = [
                responses.enter_context(cluster.http.stream("POST", "/v1/completions", json=body)) for _ in range(4)
            ]
            requests = cluster.metric("tgi_batch_current_size", "tgi_queue_size")  # answered though both are full
            assert list(requests.values()) == [2, 2]
            cluster.process.stdin.write(b"scale down\n")
            cluster.process.stdin.flush()
            cluster.wait_for("stopping")
            time.sleep(25)  # Ray's own limit is 20 s
        for stream in streams:
            *_, last_chunk, done = filter(None, stream.iter_lines())
            assert '"finish_reason":"length"' in last_chunk.replace(" ", "") and done == "data: [DONE]"

    cluster.ask(0)
    deadline = time.monotonic() + 120
    while not (new_shards := set(cluster.shards()) - set(old_shards)):
        assert time.monotonic() < deadline, "Ray started no new replica"
        time.sleep(0.5)
    assert [shard.environ()["OMP_NUM_THREADS"] for shard in new_shards] == [str(cores)]

    # A replica that left its shard for Ray to kill would take that for a crash, and start another as it exits.
    assert all(has_ended(replica, seconds=60) for replica in old_replicas)
    assert not any(folder.exists() for folder in old_folders)
