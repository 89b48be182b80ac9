"""How a line for vLLM is read. Nothing here starts a model."""

import shlex
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from trifocal.cli.commands import build_parser
from trifocal.cli.flags import options_from
from trifocal.cli.tgi_launcher import build_parser as build_launcher_parser
from trifocal.offline.options import engine_options
from trifocal.vllm_arguments import table
from trifocal.vllm_arguments.translation import translate
from trifocal_models.loading.checkpoint import CheckpointError
from trifocal_models.loading.hub import find_checkpoint
from trifocal_models.loading.suggestions import similar_model
from trifocal_router.options import OptionError, Options
from trifocal_router.options.spec import specs_of

PARSER = build_parser()
PLAIN = Options(model_id="m", num_shard=1)


def parsed(line, command="serve"):
    return PARSER.parse_args([command, *shlex.split(line)])


def options_of(line):
    return options_from(parsed(line))


@pytest.fixture
def refusal_of(capsys):
    def refusal(line):
        try:
            options_of(line)
        except OptionError as error:
            return str(error)
        except SystemExit:
            return capsys.readouterr().err
        pytest.fail(f"{line} was accepted")

    return refusal


@pytest.mark.parametrize(
    ("line", "arguments", "options"),
    [
        ("--max-model-len 32k", {"max_model_len": 32000}, {"max_total_tokens": 32000}),
        ("--max_model_len=1.5K", {"max_model_len": "1.5K"}, {"max_total_tokens": 1536}),
        ("--max-model-len -1", {"max_model_len": -1}, {}),
        ("-tp 4", {"tensor_parallel_size": 4}, {"num_shard": 4}),
        ("--max-num-batched-tokens 8K", {"max_num_batched_tokens": 8192}, {"max_batch_prefill_tokens": 8192}),
        (
            "--gpu-memory_utilization .4",
            {"gpu_memory_utilization": 0.4},
            {"cuda_memory_fraction": 0.4, "cuda_memory_scope": "instance"},
        ),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}, {"prefix_caching": False}),
        (
            "--no-enforce-eager --no-enable-lora -q None --allowed-local-media-path ''",
            {"dtype": None, "generation_config": None, "allowed_local_media_path": "", "allowed_media_domains": []},
            {},
        ),
        (
            "--max-num-seqs 8 --max-num-queued-reqs 9000",
            {"max_num_seqs": 8, "max_num_queued_reqs": 9000},
            {"max_num_seqs": 8, "max_concurrent_requests": 9000},
        ),
        ("--dtype half", {"dtype": torch.half}, {"dtype": "float16"}),
        ("-q awq_marlin", {"quantization": "awq_marlin"}, {"quantize": "awq"}),
        ("--served-model-name a", {"served_model_name": "a"}, {"served_model_name": ("a",)}),
        ("--api-key a b", {"api_key": ["a", "b"]}, {"api_key": ("a", "b")}),
        ("--mm-processor-cache-gb 0", {"mm_processor_cache_gb": 0}, {"image_cache_mb": 0}),
        ("--mm-processor-cache-gb 4", {"mm_processor_cache_gb": 4}, {}),
        (
            """--allowed-origins '["http://a", "http://b"]'""",
            {"allowed_origins": ["http://a", "http://b"]},
            {"cors_allow_origin": "http://a,http://b"},
        ),
        (
            "-sc.method ngram -sc.num_speculative_tokens=5",
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 5}},
            {"speculate": 5},
        ),
        (
            "--limit-mm-per-prompt image=3 --limit-mm-per-prompt.video 0",
            {"limit_mm_per_prompt": {"image": 3, "video": 0}},
            {"limit_mm_per_prompt": {"image": 3, "video": 0}},
        ),
        (
            "--limit-mm-per-prompt.image.count 500",
            {"limit_mm_per_prompt": {"image": {"count": 500}}},
            {"limit_mm_per_prompt": {"image": {"count": 500}}, "max_images": 500},
        ),
        (
            "--language-model-only --limit-mm-per-prompt image=3",
            {"language_model_only": True},
            {"limit_mm_per_prompt": {"image": 0, "video": 0}},
        ),
        (
            "-dp 1 --kv-cache-dtype auto --tokenizer m --cpu-offload-gb 0 --hf-overrides {} --no-enable-sleep-mode -O3",
            {
                "data_parallel_size": 1,
                "kv_cache_dtype": "auto",
                "tokenizer": "m",
                "hf_overrides": None,
                "swap_space": 4,
            },
            {},
        ),
    ],
)
def test_the_command_and_llm_mean_the_same_by_an_argument(line, arguments, options):
    expected = replace(PLAIN, **options)
    assert options_of(f"m {line}") == expected
    assert engine_options("m", {"tensor_parallel_size": 1} | arguments) == expected


def test_ray_serves_arguments_may_be_text():
    given = {"model": "m", "max_model_len": "2k", "mm_processor_kwargs": '{"fps": 1}', "served_model_name": "a"}
    given |= {"language_model_only": "false", "enable_prefix_caching": "True", "enable_sleep_mode": "False"}
    expected = Options("m", max_total_tokens=2000, mm_processor_kwargs={"fps": 1}, served_model_name=("a",))
    assert Options.from_text(translate(given, str).settings) == expected


def test_a_model_named_in_vllms_way_has_its_port_and_one_gpu():
    for line in "m", "--model m", "--enforce-eager --trust-remote-code m":
        arguments = parsed(line)
        assert (arguments.model_id, arguments.port, arguments.num_shard) == ("m", 8000, 1)
    arguments = parsed("--model-id m")
    assert (arguments.port, arguments.num_shard, arguments.hostname) == (3000, None, "127.0.0.1")
    arguments = parsed("m --host 0.0.0.0 --port 3000 --num-shard 2")
    assert (arguments.port, arguments.num_shard, arguments.hostname) == (3000, 2, "0.0.0.0")


def test_a_shard_keeps_its_own_port():
    assert parsed("--model m", command="shard").port == parsed("--model-id m", command="shard").port


def test_a_lines_host_comes_before_that_of_the_containers_entry_point():
    assert parsed("--hostname 0.0.0.0 m --host ::").hostname == "::"


@pytest.mark.parametrize(
    ("line", "keys"), [("m", ("secret",)), ("m --api-key given", ("given",)), ("--model-id m", ())]
)
def test_a_line_for_vllm_is_guarded_by_its_variables_key(monkeypatch, line, keys):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    arguments = parsed(line)
    with patch("trifocal.cli.serve.serve") as serve:
        arguments.run(options_from(arguments), arguments)
    assert serve.call_args.args[0].api_keys == keys


def test_a_long_queue_adds_no_rows_beyond_max_num_seqs():
    assert options_of("m --max-num-seqs 200 --max-num-queued-reqs 9000").row_limit("cpu") == 200


def test_a_flag_that_is_not_needed_gets_one_line():
    line = """m --trust-remote-code --tool-call-parser hermes -cc.mode=0 -cc.a.b 1 -sc '{"method": "mtp"}'"""
    notes = parsed(line).translation.notes
    flags = ["--compilation-config", "--speculative-config", "--tool-call-parser", "--trust-remote-code"]
    assert sorted(note.partition(" has no effect: ")[0] for note in notes) == flags
    assert options_of(line) == PLAIN


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m -dp 4 -pp 2", ["--data-parallel-size is not", "Ray Serve", "--pipeline-parallel-size is not"]),
        ("m --kv-cache-dtype fp8", ["--kv-cache-dtype is not supported: leave it out"]),
        ("m --tokenizer other", ["--tokenizer is not supported"]),
        ("m --max-model-length 9", ["there is no flag --max-model-length; did you mean --max-model-len?"]),
        ("m --tensor-parallel=2", ["did you mean --tensor-parallel-size?"]),
        ("m --limit-mm-per-promt.image 2", ["did you mean --limit-mm-per-prompt?"]),
        ("m --max-model-len 1.5", ["--max-model-len cannot be '1.5'"]),
        ("m -tp 2 --num-shard 4", ["--tensor-parallel-size and --num-shard set the same option"]),
        ("m --model-id other", ["--model and --model-id"]),
        ("m --model other", ["two models"]),
        ("--api_key secret m", ["--api-key takes all the words after it, so name the model first"]),
        ("--served-model-name a m", ["name the model first"]),
        ("m other", ["unrecognized arguments: other"]),
        ("m --limit-mm-per-prompt {image:2}", ["--limit-mm-per-prompt", "no JSON object"]),
        ("m --limit-mm-per-prompt.images 2", ["`images`", "it takes image, video"]),
        ("m --limit-mm-per-prompt.image -1", ["-1 as `image`"]),
        ("m --limit-mm-per-prompt.image", ["needs a value"]),
        ("m --mm-processor-kwargs.do_resize false", ["`do_resize`, which is not supported"]),
        ("m --mm-processor-kwargs.max_frames 8 --media-io-kwargs.video.num_frames 9", ["`num_frames` exceeds"]),
        ("m --default-chat-template-kwargs.enable_thinking False", ["must be true or false"]),
        ("m --default-chat-template-kwargs.add_generation_prompt false", ["has `add_generation_prompt`"]),
        ("''", ["--model cannot be ''"]),
        ("m -dpa 10.0.0.1", ["--data-parallel-address is not"]),
        ("m --override-generation-config.top_p 2", ["2 as `top_p`"]),
        ("m --served-model-name a --lora-modules a=b", ["an adapter cannot be named 'a'"]),
    ],
)
def test_a_refusal_says_what_to_do(refusal_of, line, words):
    refusal = refusal_of(line)
    assert [each for each in words if each not in refusal] == []


def test_llm_refuses_in_pythons_words():
    with pytest.raises(TypeError, match=r"no argument `max_model_length`; did you mean `max_model_len`\?"):
        engine_options("m", {"max_model_length": 9})
    with pytest.raises(TypeError, match="no argument `host`"):
        engine_options("m", {"host": "localhost"})
    with pytest.raises(ValueError, match="`pipeline_parallel_size` is not supported"):
        engine_options("m", {"pipeline_parallel_size": 2})


CONFIG = """\
# As people save it, with a byte order mark and Windows' line ends.
model: from-the-file
port: 6379
max_model_len: 4k
tensor-parallel-size: 2
served-model-name: [a, b]
enforce-eager: false
enable-prefix-caching: false
trust-remote-code: true
revision:
log-level: DEBUG
allowed-origins: ["http://a"]
mm-processor-kwargs:
  size: {longest_edge: 65536}
limit-mm-per-prompt.video: 0
"""


def test_a_file_of_flags_counts_where_the_line_is_silent(tmp_path):
    file = tmp_path / "flags.yaml"
    file.write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    arguments = parsed(f"--config {file}")
    from_file = Options(
        "from-the-file",
        max_total_tokens=4000,
        num_shard=2,
        served_model_name=("a", "b"),
        prefix_caching=False,
        cors_allow_origin="http://a",
        mm_processor_kwargs={"size": {"longest_edge": 65536}},
        limit_mm_per_prompt={"video": 0},
    )
    assert (options_from(arguments), arguments.port, arguments.log_level) == (from_file, 6379, "debug")
    overruled = options_of(f"m --config={file} --max-total-tokens 99 --served-model-name c --prefix-caching")
    assert overruled == replace(
        from_file, model_id="m", max_total_tokens=99, served_model_name="c", prefix_caching=True
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max-model-length: 5", "did you mean --max-model-len?"),
        ("- a", "must map"),
        ("a: [", "cannot be read"),
        ("revision: 2025-13-45", "cannot be read"),
        ("mm-processor-kwargs: &a {size: *a}", "cannot be read"),
        ("enforce-eager: maybe", "must be true or false"),
        ("port: many", "--port"),
    ],
)
def test_a_wrong_file_of_flags_is_refused(refusal_of, tmp_path, text, words):
    (tmp_path / "flags.yaml").write_text(text)
    assert words in refusal_of(f"m --config {tmp_path / 'flags.yaml'}")


def test_a_job_takes_them_too_and_its_prompt_stays_as_typed():
    arguments = parsed("in -o out --model m --max-model-len 2k --prompt=--max_model_len.a", command="batch")
    assert (arguments.model_id, arguments.max_total_tokens, arguments.prompt) == ("m", 2000, "--max_model_len.a")


def test_run_batch_takes_the_flags_of_its_namesake():
    arguments = parsed("-i in -o out --model m --enable-metrics --output-tmp-dir /tmp", command="run-batch")
    assert [note.split()[0] for note in arguments.translation.notes] == ["--enable-metrics", "--output-tmp-dir"]


def test_each_name_has_one_treatment():
    names = [*specs_of(Options), *table.RENAMED, *table.IGNORED, *table.REFUSED]
    assert len(names) == len(set(names))
    assert table.SWITCHES | table.OBJECTS | table.LISTS | table.ALIASES.keys() <= set(names)


def test_tgis_launcher_reads_no_new_variable_of_a_common_name():
    assert {"seed", "config", "chat_template"}.isdisjoint(vars(build_launcher_parser().parse_args([])))


def test_the_help_opens_with_an_example(capsys):
    with pytest.raises(SystemExit):
        parsed("--help")
    lines = capsys.readouterr().out.splitlines()
    assert parsed(lines[3].removeprefix("  trifocal serve")).model_id
    assert {"Model:", "Devices:", "HTTP:"} <= set(lines)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Qwen/Qwen2.5-VL-7B-Instuct", "Qwen/Qwen2.5-VL-7B-Instruct"),
        ("qwen3-vl-8b-instruct", "Qwen/Qwen3-VL-8B-Instruct"),
        ("HuggingFace/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"),
        ("Qwen/Qwen3.5-9B", None),
        ("nobody/nothing", None),
    ],
)
def test_a_mistyped_model_gets_a_suggestion(typed, meant):
    assert similar_model(typed) == meant


def test_a_mistyped_folder_gets_a_suggestion(tmp_path):
    (tmp_path / "my-model").mkdir()
    (tmp_path / "my-model" / "config.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"did you mean .*/my-model\?"):
        find_checkpoint(str(tmp_path / "my-modle"))
