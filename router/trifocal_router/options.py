"""The engine's settings. Each is declared once: the flags, their help and the Python arguments follow from here."""

import argparse
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from pydantic import TypeAdapter

GPU_MODEL = "Qwen/Qwen2-VL-2B-Instruct"
CPU_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
KEY_VARIABLE = "TRIFOCAL_API_KEY"
MAX_CHOICES = 64
MAX_TOP_LOGPROBS = 20


class OptionError(ValueError):
    pass


def _option(
    default: Any, kind: type, help: str, choices: tuple[str, ...] = (), least: int = 1, most: int = 2**31 - 1
) -> Any:
    return field(
        default=default, metadata={"kind": kind, "help": help, "choices": choices, "least": least, "most": most}
    )


@dataclass(frozen=True)
class Options:
    model_id: str | None = _option(
        None, str, f"A hub id or a folder. Default: {GPU_MODEL} on a GPU, {CPU_MODEL} on a CPU."
    )
    revision: str | None = _option(None, str, "The branch, tag or commit on the hub.")
    lora: str | None = _option(None, str, "The folder or hub id of a PEFT LoRA adapter, to merge into the weights.")
    device: str = _option("auto", str, "`auto` takes a GPU if torch sees one.", ("auto", "cpu", "cuda"))
    dtype: str = _option(
        "auto", str, "Of weights and KV cache. `auto` is the checkpoint's.", ("auto", "bfloat16", "float16", "float32")
    )
    quantize: str | None = _option(None, str, "Round the decoder's weights as they are loaded.", ("int8",))
    num_shard: int | None = _option(
        None, int, "Processes that split the model, one a device. Default: the most GPUs that its heads allow, or 1."
    )
    enforce_eager: bool = _option(False, bool, "Decode without CUDA graphs.")
    cuda_memory_fraction: float = _option(0.95, float, "The share of each GPU's memory that may be in use, by anyone.")
    max_total_tokens: int | None = _option(
        None,
        int,
        "The most tokens in one request, prompt and answer. Default: the model's context, or the cache if smaller.",
        least=2,
    )
    max_batch_total_tokens: int | None = _option(
        None,
        int,
        "The KV cache's size. Default: a GPU's free memory; on a CPU 1 GiB, or one full request if larger.",
    )
    max_batch_prefill_tokens: int = _option(4096, int, "The most prompt tokens that one step computes.")
    max_stall_ms: int = _option(
        150, int, "The gap between tokens that running streams should see while prompts are computed."
    )
    max_concurrent_requests: int = _option(128, int, "Requests queued or running. Beyond it, HTTP answers 429.")
    max_pixels: int | None = _option(
        None,
        int,
        "The most pixels in an image after resizing. Default: the checkpoint's rule, "
        "but on a CPU 1048576 for Qwen models and for the default model.",
    )
    max_video_tokens: int | None = _option(
        None, int, "The most tokens in a video. Default: 16384 on a GPU, 2048 on a CPU.", least=64
    )
    max_source_pixels: int = _option(128_000_000, int, "The most pixels in an image or a frame before resizing.")
    prefix_caching: bool = _option(True, bool, "Reuse the keys and values of earlier prompts and answers.")
    image_cache_mb: int = _option(
        128, int, "The size in MiB of each image cache: the router's pixels, the shard's embeddings.", least=0
    )
    max_input_tokens: int | None = _option(
        None, int, "The most tokens in a prompt. Default: all but one of a request's."
    )
    max_images: int = _option(256, int, "The most images and videos in a request.", least=0)
    max_stop_sequences: int = _option(64, int, "The most stop strings in a request.", least=0)
    max_json_depth: int = _option(64, int, "How deeply a schema may nest.", most=100)
    disable_grammar_support: bool = _option(False, bool, "Refuse structured output, and start a little sooner.")
    allowed_media_hosts: str | None = _option(
        None, str, "Hosts to fetch from although they are not public: names, HOST:PORT or networks, with commas."
    )
    max_media_bytes: int = _option(256 << 20, int, "The most bytes fetched for a request.", most=2**40)
    media_timeout: int = _option(20, int, "The seconds that a request's fetches may take.")
    decode_timeout: int = _option(120, int, "The seconds that decoding a request's images and videos may take.")
    shard_timeout: int = _option(60, int, "The seconds without progress after which a shard with work counts as hung.")
    otlp_endpoint: str | None = _option(
        None, str, "The collector for traces, such as http://localhost:4317. Default: OTEL_EXPORTER_OTLP_ENDPOINT."
    )
    otlp_service_name: str | None = _option(None, str, "In traces. Default: OTEL_SERVICE_NAME, or trifocal.")
    json_output: bool = _option(False, bool, "Write the log as JSON lines.")

    # Only for HTTP, from here on.
    api_key: str | None = _option(None, str, f"The bearer token that a POST needs. Default: {KEY_VARIABLE}, or none.")
    cors_allow_origin: str | None = _option(
        None, str, "The origins whose pages may call the server, with commas, or *."
    )
    payload_limit: int = _option(256 << 20, int, "The most bytes in a request's body.", most=2**40)
    max_client_batch_size: int = _option(32, int, "The most prompts in a request for completions.")
    max_best_of: int = _option(MAX_CHOICES, int, "The largest `best_of` on TGI's routes.", most=MAX_CHOICES)
    max_top_n_tokens: int = _option(MAX_TOP_LOGPROBS, int, "The largest `top_n_tokens` there.", (), 0, MAX_TOP_LOGPROBS)
    prefill_logprobs: bool = _option(True, bool, "Let `decoder_input_details` score the prompt.")

    def __post_init__(self) -> None:
        for option in fields(self):
            value, rules = getattr(self, option.name), option.metadata
            if value is None and option.default is None:
                continue
            if rules["choices"] and value not in rules["choices"]:
                raise OptionError(f"{flag(option.name)} must be one of {', '.join(rules['choices'])}, not {value!r}")
            if rules["kind"] is int and not (isinstance(value, int) and rules["least"] <= value <= rules["most"]):
                raise OptionError(
                    f"{flag(option.name)} must be an integer from {rules['least']} to {rules['most']}, not {value!r}"
                )
        key = os.environ.get(KEY_VARIABLE) if self.api_key is None else self.api_key
        self.__dict__["api_key"] = key and key.strip()  # one from a file ends in a line break
        if self.api_key == "":
            raise OptionError(f"--api-key or {KEY_VARIABLE} is empty, which would let everybody in")
        if self.max_total_tokens and (self.max_input_tokens or 0) >= self.max_total_tokens:
            raise OptionError("--max-input-tokens must be less than --max-total-tokens")
        if not 0 < self.cuda_memory_fraction <= 1:
            raise OptionError(
                f"--cuda-memory-fraction must be above 0 and at most 1, not {self.cuda_memory_fraction!r}"
            )
        if self.max_batch_total_tokens and (self.max_total_tokens or 0) > self.max_batch_total_tokens:
            raise OptionError("--max-total-tokens must not exceed --max-batch-total-tokens")

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser, wanted: Callable[[str], bool] = bool) -> None:
        for option in (option for option in fields(cls) if wanted(option.name)):
            kind, text = option.metadata["kind"], option.metadata["help"].replace("%", "%%")
            settings = {
                "type": kind,
                "choices": option.metadata["choices"] or None,
                "metavar": "N" if kind is int else None,
            }
            if kind is bool:
                settings = {"action": argparse.BooleanOptionalAction if option.default else "store_true"}
            default = "" if option.default is None else f" Default: {option.default}."
            parser.add_argument(flag(option.name), default=option.default, help=text + default, **settings)

    @classmethod
    def from_flags(cls, arguments: argparse.Namespace) -> "Options":
        return cls(
            **{option.name: getattr(arguments, option.name) for option in fields(cls) if option.name in arguments}
        )

    @classmethod
    def from_text(cls, settings: Mapping[str, Any]) -> "Options":
        """Values may be strings, as on another program's command line."""
        if unknown := settings.keys() - {option.name for option in fields(cls)}:
            raise OptionError(f"there is no option {min(unknown)!r}")
        return TypeAdapter(cls).validate_python(settings)


def is_for_http(name: str) -> bool:
    names = [option.name for option in fields(Options)]
    return names.index(name) >= names.index("api_key")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
