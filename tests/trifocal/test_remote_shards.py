"""`trifocal shard` and `trifocal router`, over TCP on loopback."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import grpc
import psutil
import pytest
import trustme

from tests.support.adapters import adapted
from tests.support.engines import chat
from tests.support.forks import run_forked
from tests.support.pictures import data_uri, picture
from tests.support.servers import COMMAND, free_ports, has_ended, started
from trifocal.runtime import launcher
from trifocal_proto import generate_pb2 as pb
from trifocal_proto.generate_pb2_grpc import ShardStub
from trifocal_router.options import Options

ENVIRONMENT = os.environ | {"TRIFOCAL_SHARD_TOKEN": "sésame", "GLOO_SOCKET_IFNAME": "lo"}
PHOTO = picture(0, 700, 560)  # too large to go inside a Prefill, so it is uploaded
BODY = {"inputs": f"![]({data_uri(PHOTO)})What?", "parameters": {"max_new_tokens": 20}}
LONG = {
    "messages": [{"role": "user", "content": "Go"}],
    "max_tokens": 200,
    "seed": 0,
    "ignore_eos": True,
    "stream": True,
}


@contextmanager
def shards(model, count, *flags, restarts=0):
    """Run so many ranks under torchrun, and yield their addresses and its process."""
    port = free_ports(count + 1)
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", "--master-addr=127.0.0.1"]
    command = [
        *torchrun,
        f"--max-restarts={restarts}",
        f"--master-port={port + count}",
        "-m",
        "trifocal",
        "shard",
        f"--model-id={model}",
        f"--port={port}",
    ]
    process = psutil.Popen([*command, "--device=cpu", "--dtype=float32", *flags], env=ENVIRONMENT)
    try:
        yield [f"127.0.0.1:{port + rank}" for rank in range(count)], process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
        process.wait()


def router(model, addresses, *flags):
    return [*COMMAND, "router", f"--model-id={model}", f"--shards={','.join(addresses)}", "--port=0", *flags]


def refusal_of(command, **variables):
    result = run_forked(command, env=ENVIRONMENT | variables)
    assert result.returncode != 0 and "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_two_ranks_under_torchrun(qwen, idefics, server):
    with shards(qwen, 2) as (addresses, torchrun):
        assert "refused: the token is wrong" in refusal_of(router(qwen, addresses), TRIFOCAL_SHARD_TOKEN="guess")
        assert "has 2 ranks, but the shards given are the ranks [1]" in refusal_of(router(qwen, addresses[1:]))
        assert "has another checkpoint" in refusal_of(router(idefics, addresses))
        with grpc.insecure_channel(addresses[0]) as channel:
            stub = ShardStub(channel)
            for call in lambda: stub.Warmup(pb.WarmupCall()), lambda: next(stub.Attach(pb.AttachCall())):
                with pytest.raises(grpc.RpcError) as refusal:
                    call()
                assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED

        ranks = torchrun.children()
        with started(router(qwen, addresses[::-1]), env=ENVIRONMENT) as remote:
            assert "already serves another router" in refusal_of(router(qwen, addresses))
            assert remote.http.post("/generate", json=BODY).json() == server.http.post("/generate", json=BODY).json()
            assert remote.http.get("/info").json()["num_shard"] == 2
            listening = [c.laddr for rank in ranks for c in rank.net_connections() if c.status == psutil.CONN_LISTEN]
            assert listening and all(address.ip.endswith("127.0.0.1") for address in listening)
        assert len(ranks) == 2 and all(map(has_ended, ranks))
        assert torchrun.wait(60) == 0


@pytest.mark.slow
def test_torchrun_restarts_the_ranks_and_a_stream_goes_on(qwen):
    with (
        shards(qwen, 2, restarts=1) as (addresses, torchrun),
        started(router(qwen, addresses), env=ENVIRONMENT) as remote,
    ):
        expected, ranks = remote.events("/v1/chat/completions", LONG), torchrun.children()
        with remote.stream("/v1/chat/completions", LONG) as events:
            first = next(events)
            ranks[1].kill()
            *streamed, _ = first, *events
        assert [event["choices"] for event in streamed] == [event["choices"] for event in expected[:-1]]
        assert remote.metric("trifocal_shard_restarts_total") >= 1 and all(map(has_ended, ranks))


@pytest.mark.slow
def test_tls_and_a_host_that_falls_silent(qwen, server, tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    certificate.private_key_pem.write_to_path(tmp_path / "key")
    with (
        shards(qwen, 1, f"--tls-cert={tmp_path}/cert", f"--tls-key={tmp_path}/key") as (addresses, torchrun),
        started(
            router(qwen, addresses, f"--tls-ca={tmp_path}/ca", "--shard-timeout=1"),
            env=ENVIRONMENT,
            stderr=subprocess.PIPE,
        ) as remote,
    ):
        assert remote.http.post("/generate", json=BODY).json() == server.http.post("/generate", json=BODY).json()
        with grpc.insecure_channel(addresses[0]) as plain, pytest.raises(grpc.RpcError) as refusal:
            ShardStub(plain).Info(pb.InfoCall())
        assert refusal.value.code() == grpc.StatusCode.UNAVAILABLE
        (rank,) = torchrun.children()
        rank.suspend()
        try:
            assert remote.process.wait(90) == 1
            assert "did not come back in 1 s" in remote.process.stderr.read().splitlines()[-1]
        finally:
            rank.resume()
        assert has_ended(rank)


@pytest.mark.slow
def test_the_router_must_name_the_shards_adapters_in_their_order(qwen):
    model = adapted(qwen)
    flag, *modules = model.flag
    with shards(qwen, 1, flag, *modules) as (addresses, _):
        for flags in [], [flag, *modules[::-1]]:
            assert "give both the same --lora-modules" in refusal_of(router(qwen, addresses, *flags))
        elsewhere = [f"{name}=/on/another/host" for name in model.folders]
        with started(router(qwen, addresses, flag, *elsewhere), env=ENVIRONMENT) as remote:
            parts = [{"type": "image_url", "image_url": data_uri(picture(1))}, {"type": "text", "text": "What?"}]
            body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 4, "temperature": 0}
            reply = remote.http.post("/v1/chat/completions", json=body | {"model": "both", "logprobs": True}).json()
    _, _, expected = model.oracles["both"].greedy(chat(picture(1), "What?"), 4)
    tokens = reply["choices"][0]["logprobs"]["content"]
    assert [token["logprob"] for token in tokens] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("command", [["shard"], ["router", "--shards=127.0.0.1:1"]], ids=lambda command: command[0])
def test_a_token_is_required(qwen, command):
    assert "set TRIFOCAL_SHARD_TOKEN" in refusal_of([*COMMAND, *command, f"--model-id={qwen}"], TRIFOCAL_SHARD_TOKEN="")


@pytest.mark.parametrize(("gpus", "shards"), [(1, 1), (3, 2), (8, 4)])
def test_the_default_is_the_most_gpus_that_the_heads_allow(qwen, monkeypatch, gpus, shards):
    monkeypatch.setattr(launcher, "count_gpus", lambda is_required: gpus)
    options, _ = launcher.resolve(Options(str(qwen)))
    assert (options.device, options.num_shard) == ("cuda", shards)
