"""The metrics, and the dashboard and alerts in deploy/monitoring, as a real Prometheus sees them."""

import asyncio
import json
import math
import re
import shutil
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.adapters import adapted
from tests.support.pictures import data_uri, picture
from tests.support.servers import free_ports, serving
from trifocal.runtime.replica_metrics import ReplicaMetrics
from trifocal_router.api import metrics as metrics_routes
from trifocal_router.api.app import create_app
from trifocal_router.options import Options

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"
DASHBOARD = json.loads((MONITORING / "grafana" / "trifocal.json").read_text())
(RULE_GROUP,) = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule["expr"] for rule in RULE_GROUP["rules"]}
QUERIES = {
    f"{panel['title']}: {target['legendFormat']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}

ROUTE = "/v1/chat/completions"
CACHE_TOKENS, PAGE_TOKENS = 384, 32
SHORT, LONG = 8, 340  # tokens in an answer; two long ones do not fit in the cache together

TGI_VALUES = [
    "tgi_request_count",
    "tgi_request_success",
    "tgi_request_failure",
    "tgi_batch_inference_count",
    "tgi_batch_inference_success",
    "tgi_batch_inference_failure",
    "tgi_batch_concat",
    "tgi_queue_size",
    "tgi_batch_current_size",
    "tgi_batch_current_max_tokens",
]
TGI_REQUEST_HISTOGRAMS = [
    "tgi_request_duration",
    "tgi_request_validation_duration",
    "tgi_request_queue_duration",
    "tgi_request_inference_duration",
    "tgi_request_mean_time_per_token_duration",
    "tgi_request_input_length",
    "tgi_request_generated_tokens",
    "tgi_request_max_new_tokens",
]
TGI_BATCH_HISTOGRAMS = [
    "tgi_batch_inference_duration",
    "tgi_batch_forward_duration",
    "tgi_batch_decode_duration",
    "tgi_batch_filter_duration",
    "tgi_batch_concat_duration",
    "tgi_batch_next_size",
]

# What vLLM's dashboards, old and new, and the autoscalers and gateways for it ask for.
VLLM_HISTOGRAMS = [
    "e2e_request_latency_seconds",
    "time_to_first_token_seconds",
    "inter_token_latency_seconds",
    "time_per_output_token_seconds",
    "request_time_per_output_token_seconds",
    "request_queue_time_seconds",
    "time_in_queue_requests",
    "request_inference_time_seconds",
    "request_prefill_time_seconds",
    "request_decode_time_seconds",
    "request_prompt_tokens",
    "request_generation_tokens",
    "request_max_num_generation_tokens",
    "request_params_max_tokens",
    "request_params_n",
    "iteration_tokens_total",
]
VLLM_COUNTERS = [
    "prompt_tokens",
    "generation_tokens",
    "request_success",
    "num_preemptions",
    "prefix_cache_queries",
    "prefix_cache_hits",
    "gpu_prefix_cache_queries",
    "gpu_prefix_cache_hits",
    "mm_cache_queries",
    "mm_cache_hits",
]
VLLM_GAUGES = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "gpu_cache_usage_perc"]


def chat(text, image=None, **settings):
    parts = [{"type": "image_url", "image_url": {"url": image}}] if image else []
    messages = [{"role": "user", "content": [{"type": "text", "text": text}, *parts]}]
    return {"messages": messages, "max_tokens": SHORT, "temperature": 0, "ignore_eos": True} | settings


def wait_until(condition):
    deadline = time.monotonic() + 60
    while True:
        with suppress(httpx.ConnectError, httpx.HTTPStatusError):  # while Prometheus starts
            if condition():
                return
        assert time.monotonic() < deadline
        time.sleep(0.05)


def scrape(server):
    lines = [line for line in server.http.get("/metrics").text.splitlines() if not line.startswith("#")]
    return {series: float(value) for series, value in (line.rsplit(" ", 1) for line in lines)}


class Prometheus:
    def __init__(self, http):
        self._http = http

    def get(self, route, **parameters):
        response = self._http.get(route, params=parameters)
        assert response.status_code != 400, response.text
        return response.raise_for_status().json()["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]


@contextmanager
def scraping(folder, port, own_port):
    """With the shipped configuration, but for the target's port and the intervals."""
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{port}"]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(MONITORING / "alerts.yml", folder)
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{own_port}"
    with (
        subprocess.Popen(["prometheus", *flags, "--log.level=warn"], cwd=folder) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{own_port}/api/v1/", timeout=60) as http,
    ):
        try:
            yield Prometheus(http)
        finally:
            process.kill()


def ask_one_by_one(server):
    """Five answers and three refusals. Returns each answer's prompt tokens, and those of them that were cached."""
    image = data_uri(picture(0, 200, 200))
    bodies = [chat("Hi"), chat("Look.", image), chat("Look.", image), chat("Now see.", image)]
    usages = [server.http.post(ROUTE, json=body).json()["usage"] for body in bodies]
    raw = server.http.post("/generate", json={"inputs": "Once", "parameters": {"max_new_tokens": SHORT}})
    assert int(raw.headers["x-generated-tokens"]) == SHORT

    assert server.http.post(ROUTE, json=chat("Hi", max_tokens=CACHE_TOKENS)).status_code == 400
    assert server.http.post("/generate", content="{").status_code == 400
    assert server.events("/generate_stream", {"inputs": ""})[0]["error_type"] == "validation"
    prompts = [usage["prompt_tokens"] for usage in usages] + [int(raw.headers["x-prompt-tokens"])]
    return prompts, [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] + [0]


def crowd(server):
    """Three streams and a 429. One stream is dropped, and the others outgrow the cache. Returns a scrape on the way."""
    bodies = [chat(text, max_tokens=LONG, stream=True) for text in "ABC"]
    with ExitStack() as streams:
        server.shard.suspend()  # so that none ends before all have come
        streams.callback(server.shard.resume)
        kept = [streams.enter_context(server.stream(ROUTE, body)) for body in bodies[:2]]
        with server.stream(ROUTE, bodies[2]):
            assert server.http.post(ROUTE, json=chat("Hi")).status_code == 429
            stopped = scrape(server)
        wait_until(lambda: server.metric('tgi_request_failure{err="dropped"}'))
        server.shard.resume()
        assert [len(list(events)) for events in kept] == [LONG + 1] * 2
    return stopped


@pytest.fixture(scope="module")
def run(qwen, tmp_path_factory):
    port = free_ports(2)
    limits = f"--max-batch-total-tokens={CACHE_TOKENS}", "--max-concurrent-requests=3"
    with ExitStack() as stack:
        prometheus = None
        if shutil.which("prometheus"):  # first, since it takes five seconds to find its target
            prometheus = stack.enter_context(scraping(tmp_path_factory.mktemp("prometheus"), port, port + 1))
        server = stack.enter_context(serving(qwen, f"--port={port}", *limits, forked=True))
        fresh = scrape(server)
        if prometheus:
            wait_until(lambda: prometheus.values("tgi_request_count") == [0])
        prompts, cached = ask_one_by_one(server)
        calm, stopped = scrape(server), crowd(server)
        assert server.pages_in_use() == 0
        yield SimpleNamespace(
            prometheus=prometheus,
            server=server,
            prompts=prompts,
            cached=cached,
            fresh=fresh,
            calm=calm,
            stopped=stopped,
            last=scrape(server),
        )


@pytest.fixture
def prometheus(run):
    if not run.prometheus:
        pytest.skip("prometheus is not on PATH")
    wait_until(lambda: run.prometheus.values("tgi_request_success") == [run.last["tgi_request_success"]])
    return run.prometheus


def assert_values(scraped, expected):
    assert {series: scraped[series] for series in expected} == expected


def of_vllm(scraped):
    """Return vLLM's series without their prefix, and without the two labels that nearly all have."""
    short = {}
    for series, value in scraped.items():
        if series.startswith("vllm:"):
            labels = re.findall(r'\b(?!engine=|model_name=)\w+="[^"]*"', series)
            short[" ".join([series.removeprefix("vllm:").partition("{")[0], *labels])] = value
    return short


def test_tgis_names_are_there_from_the_start(run):
    histograms = TGI_REQUEST_HISTOGRAMS + TGI_BATCH_HISTOGRAMS
    expected = {*TGI_VALUES, "tgi_request_skipped_tokens_sum", "tgi_request_skipped_tokens_count"}
    expected |= {f"{name}_{part}" for name in histograms for part in ("bucket", "sum", "count")}
    of_tgi = {series: value for series, value in run.fresh.items() if series.startswith("tgi_")}
    assert {series.partition("{")[0] for series in of_tgi} == expected
    assert set(of_tgi.values()) == {0}


def test_the_counts_after_requests_that_come_one_by_one(run):
    assert [tokens > 0 for tokens in run.cached] == [False, False, True, False, False]
    expected = {
        "tgi_request_count": 8,
        "tgi_request_success": 5,
        'tgi_request_failure{err="validation"}': 3,
        "tgi_request_input_length_sum": sum(run.prompts),
        'tgi_request_input_length_bucket{le="32.0"}': sum(tokens <= 32 for tokens in run.prompts),
        "tgi_request_generated_tokens_sum": 5 * SHORT,
        'tgi_request_generated_tokens_bucket{le="6.0"}': 0,
        'tgi_request_generated_tokens_bucket{le="8.0"}': 5,
        "tgi_request_max_new_tokens_sum": 5 * SHORT,
        "tgi_request_skipped_tokens_count": 5,
        "tgi_batch_next_size_count": 5,
        "tgi_batch_next_size_sum": 5,
        "trifocal_time_to_first_token_seconds_count": 5,
        "trifocal_inter_token_seconds_count": 5 * (SHORT - 1),
        "trifocal_vision_seconds_count": 1,
        "trifocal_generated_tokens_total": 5 * SHORT,
        "trifocal_prompt_tokens_total": sum(run.prompts),
        "trifocal_cached_prompt_tokens_total": sum(run.cached),
        'trifocal_pixel_cache_lookups_total{result="hit"}': 2,
        'trifocal_pixel_cache_lookups_total{result="miss"}': 1,
        'trifocal_embedding_cache_lookups_total{result="hit"}': 2,
        'trifocal_embedding_cache_lookups_total{result="miss"}': 1,
        "trifocal_preemptions_total": 0,
    }
    assert_values(run.calm, expected | {f"{name}_count": 5 for name in TGI_REQUEST_HISTOGRAMS})


def test_a_stopped_shard_shows_in_the_gauges(run):
    assert [scraped["trifocal_shard_up"] for scraped in (run.calm, run.stopped, run.last)] == [1, 0, 1]
    assert run.stopped["tgi_queue_size"] + run.stopped["tgi_batch_current_size"] == 3


def test_a_preempted_request_counts_once(run):
    preemptions = run.server.shard_health().preemptions
    assert preemptions > 0
    expected = {
        "tgi_request_count": 12,
        "tgi_request_success": 7,
        'tgi_request_failure{err="validation"}': 3,
        'tgi_request_failure{err="overloaded"}': 1,
        'tgi_request_failure{err="dropped"}': 1,
        'tgi_request_failure{err="generation"}': 0,
        'tgi_request_failure{err="incomplete"}': 0,
        "tgi_request_generated_tokens_sum": 5 * SHORT + 2 * LONG,
        "trifocal_time_to_first_token_seconds_count": 7,
        "trifocal_inter_token_seconds_count": 5 * (SHORT - 1) + 2 * (LONG - 1),
        "trifocal_prompt_tokens_total": run.last["tgi_request_input_length_sum"],
        "trifocal_preemptions_total": preemptions,
        "trifocal_shard_restarts_total": 0,
        "trifocal_kv_cache_pages": CACHE_TOKENS // PAGE_TOKENS,
        "trifocal_kv_cache_used_pages": 0,
        "tgi_queue_size": 0,
        "tgi_batch_current_size": 0,
        "tgi_batch_current_max_tokens": 0,
    }
    assert_values(run.last, expected | {f"{name}_count": 7 for name in TGI_REQUEST_HISTOGRAMS})


@pytest.mark.parametrize("method", ["prefill", "decode"])
def test_every_step_is_counted_and_timed(run, method):
    label = f'{{method="{method}"}}'
    steps = run.last[f"tgi_batch_inference_count{label}"]
    assert steps > 0
    expected = {f"tgi_batch_{part}_duration_count{label}": steps for part in ("inference", "forward", "decode")}
    expected |= {f"tgi_batch_inference_success{label}": steps, f"tgi_batch_inference_failure{label}": 0}
    assert_values(run.last, expected)


def test_vllms_counts_after_requests_that_come_one_by_one(run):
    expected = {
        'request_success_total finished_reason="length"': 5,
        'request_success_total finished_reason="stop"': 0,
        "prompt_tokens_total": sum(run.prompts),
        "generation_tokens_total": 5 * SHORT,
        "prefix_cache_queries_total": sum(run.prompts),
        "prefix_cache_hits_total": sum(run.cached),
        "mm_cache_queries_total": 3,
        "mm_cache_hits_total": 2,
        "request_prompt_tokens_sum": sum(run.prompts),
        "request_prefill_kv_computed_tokens_sum": sum(run.prompts) - sum(run.cached),
        'request_generation_tokens_bucket le="5.0"': 0,
        'request_generation_tokens_bucket le="10.0"': 5,
        "iteration_tokens_total_sum": sum(run.prompts) - sum(run.cached) + 5 * SHORT,
        'time_to_first_token_seconds_bucket le="2560.0"': 5,
        'inter_token_latency_seconds_bucket le="80.0"': 5 * (SHORT - 1),
        'e2e_request_latency_seconds_bucket le="7680.0"': 5,
    }
    assert_values(of_vllm(run.calm), expected)
    assert run.calm['http_requests_total{handler="/v1/chat/completions",method="POST",status="4xx"}'] == 1


def test_vllms_times_are_parts_of_one_another(run):
    """Each is between two moments of a request's life, so that the time for which it is preempted counts too."""
    sums = of_vllm(run.last)
    queue, prefill, decode, inference = (
        sums[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode", "inference")
    )
    first_token = sums["time_to_first_token_seconds_sum"]
    assert min(queue, prefill, decode) > 0
    assert prefill + decode == pytest.approx(inference)
    assert run.last["tgi_request_validation_duration_sum"] + queue + prefill == pytest.approx(first_token)
    assert first_token + decode == pytest.approx(sums["e2e_request_latency_seconds_sum"])
    calm = of_vllm(run.calm)
    mean_gaps = calm["request_decode_time_seconds_sum"] / (SHORT - 1)
    assert calm["request_time_per_output_token_seconds_sum"] == pytest.approx(mean_gaps)


def test_vllms_series_under_load(run):
    stopped = of_vllm(run.stopped)
    assert stopped["num_requests_running"] + stopped["num_requests_waiting"] == 3
    expected = {
        'request_success_total finished_reason="length"': 7,
        'request_success_total finished_reason="abort"': 1,
        'request_success_total finished_reason="error"': 0,
        "num_preemptions_total": run.last["trifocal_preemptions_total"],
    }
    assert_values(of_vllm(run.last), expected | dict.fromkeys(VLLM_GAUGES, 0))


def test_vllms_series_are_the_same_from_the_start_whatever_clients_send(run):
    assert of_vllm(run.fresh).keys() == of_vllm(run.last).keys()


def test_vllms_gauges_while_choices_run(server):
    body = chat("Hi", max_tokens=1000, n=3, stream=True)
    before = of_vllm(scrape(server))
    with server.stream(ROUTE, body) as events:
        next(events)
        scraped = scrape(server)
    assert server.pages_in_use() == 0
    busy = of_vllm(scraped)
    assert (busy["num_requests_running"], busy["num_requests_waiting"]) == (3, 0)
    share = scraped["trifocal_kv_cache_used_pages"] / scraped["trifocal_kv_cache_pages"]
    assert share > 0 and busy["kv_cache_usage_perc"] == pytest.approx(share)
    aborted = 'request_success_total finished_reason="abort"'
    assert of_vllm(scrape(server))[aborted] == before[aborted] + 3


def test_a_beam_searchs_steps_count_as_decoding(server):
    before = of_vllm(scrape(server))
    reply = server.http.post(ROUTE, json=chat("Hi", max_tokens=20, use_beam_search=True, n=2, return_stages=True))
    after = of_vllm(scrape(server))
    stages = {stage["name"]: stage["end"] - stage["start"] for stage in reply.json()["stages"]}
    prefill = "request_prefill_time_seconds_sum"
    assert after[prefill] - before[prefill] == pytest.approx(2 * stages["prefill"], abs=1e-3)


async def test_scrapes_at_once_are_written_by_one_thread(monkeypatch):
    threads = set()

    def generate_latest(registry):
        threads.add(threading.get_ident())
        time.sleep(0.01)  # so that a pool would find none of its threads idle
        return b""

    monkeypatch.setattr(metrics_routes, "generate_latest", generate_latest)
    app = create_app(Options())
    app.state.engine = SimpleNamespace(update_gauges=AsyncMock())
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as client:
        responses = await asyncio.gather(*(client.get("/metrics") for _ in range(4)))
    assert all(response.is_success for response in responses)
    assert len(threads) == 1 and threading.get_ident() not in threads


def test_queries_like_those_of_vllms_dashboards_have_data(prometheus, qwen):
    assert prometheus.get("label/model_name/values") == [str(qwen)]
    model = f'{{model_name="{qwen}", engine="0"}}'
    queries = [f"sum by (model_name) (rate(vllm:{name}_total{model}[10m]))" for name in VLLM_COUNTERS]
    for name in VLLM_HISTOGRAMS:
        queries.append(f"histogram_quantile(0.9, sum by (le) (rate(vllm:{name}_bucket{model}[10m])))")
        queries.append(f"rate(vllm:{name}_sum{model}[10m]) / rate(vllm:{name}_count{model}[10m])")
    for query in queries:
        (value,) = prometheus.values(query)
        assert 0 < value < math.inf, query
    for name in VLLM_GAUGES:
        assert len(prometheus.values(f"vllm:{name}{model}")) == 1, name
    assert len(prometheus.values(f"sum by (finished_reason) (increase(vllm:request_success_total{model}[10m]))")) == 5


def test_a_gateway_finds_the_caches_size_and_the_adapters(prometheus):
    pages = CACHE_TOKENS // PAGE_TOKENS
    assert prometheus.values(f'vllm:cache_config_info{{block_size="{PAGE_TOKENS}", num_gpu_blocks="{pages}"}}') == [1]
    (updated,) = prometheus.values('vllm:lora_requests_info{max_lora="0", running_lora_adapters=""}')
    assert updated > prometheus.values("process_start_time_seconds")[0]


@pytest.mark.slow
def test_a_gateway_sees_which_adapters_run_and_wait(qwen):
    model = adapted(qwen)
    modules = [f"{name}={model.folders[name]}" for name in ("text", "both", "tower")]
    flags = "--enable-lora", "--lora-modules", *modules, "--max-batch-rows=1"
    with serving(model.base, *flags, forked=True) as server, ExitStack() as streams:
        server.shard.suspend()
        streams.callback(server.shard.resume)
        for name in "text", "both":
            streams.enter_context(server.stream(ROUTE, chat("Hi", model=name, stream=True)))
        scraped = scrape(server)
    (series,) = (series for series in scraped if series.startswith("vllm:lora_requests_info"))
    assert series.endswith('{max_lora="3",running_lora_adapters="text",waiting_lora_adapters="both"}')
    assert_values(of_vllm(scraped), {"num_requests_running": 1, "num_requests_waiting": 1})


async def test_replicas_keep_vllms_names_and_labels(server, qwen):
    replicas = ReplicaMetrics()
    scraping = asyncio.create_task(replicas.scrape())
    await asyncio.sleep(0)
    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    for replica in "ab":
        replicas.add(replica, families)
    joined = (await scraping).decode()
    for replica in "ab":
        assert f'vllm:prompt_tokens_total{{engine="0",model_name="{qwen}",replica="{replica}"}}' in joined


@pytest.mark.parametrize("name", QUERIES)
def test_a_query_of_the_dashboard_has_data(prometheus, name):
    (variable,) = DASHBOARD["templating"]["list"]
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
    (instance,) = prometheus.get(f"label/{label}/values", **{"match[]": selector})
    query = re.sub(r"\$__(rate_interval|range)", "10m", QUERIES[name].replace(f"${variable['name']}", instance))
    values = prometheus.values(query)
    assert values and all(map(math.isfinite, values))


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_has_data_to_compare_with_its_threshold(prometheus, name):
    query, thresholds = re.subn(r" (==|>) [\d.]+$", "", ALERTS[name], flags=re.MULTILINE)
    values = prometheus.values(query)
    assert thresholds and values and all(map(math.isfinite, values))


def test_the_rules_load_and_a_429_raises_its_alert(prometheus):
    def rules():
        return {rule["name"]: rule for rule in prometheus.get("rules")["groups"][0]["rules"]}

    wait_until(lambda: rules()["TrifocalOverloaded"]["alerts"])
    assert {name: rule["health"] for name, rule in rules().items()} == dict.fromkeys(ALERTS, "ok")
    (alert,) = rules()["TrifocalOverloaded"]["alerts"]
    assert re.fullmatch(r"127\.0\.0\.1:\d+ turns away [\d.]+% of its requests", alert["annotations"]["summary"])


def test_the_dashboard_uses_a_provisioned_data_source():
    sources = yaml.safe_load((MONITORING / "grafana" / "datasources.yml").read_text())["datasources"]
    used = {(p["datasource"]["type"], p["datasource"]["uid"]) for p in DASHBOARD["panels"] if p["type"] != "row"}
    assert used == {(source["type"], source["uid"]) for source in sources if source.get("isDefault")}
