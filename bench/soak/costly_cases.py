"""What the costly clients send over HTTP: a function for each case, and then the table of them all."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from bench.soak.costly_client import RawRequest, post
from bench.soak.costly_inputs import HUGE_SIDE, digits, huge_png, long_video, padded_png, prose, video_of_huge_frames
from bench.workload import CHAT_ROUTE, Json, image_part
from tests.support.documents import PdfPage, endless_pdf, pdf_file
from tests.support.pictures import data_uri

MOST_GROWTH_MIB = 1024


@dataclass(frozen=True)
class Target:
    """What a case needs to know of its server."""

    vocab_size: int
    max_total_tokens: int
    file_host: str = ""  # the `HOST:PORT` of the file server

    def fitting(self, tokens: int) -> int:
        """Return so many tokens, or as large a share of this server's context as they are of 32,768."""
        return min(tokens, tokens * self.max_total_tokens // 32_768)

    def rows(self, rows: int) -> int:
        """Return so many rows, or fewer if a small cache could not give each of them a few pages."""
        return min(rows, self.max_total_tokens // 160)


@dataclass(frozen=True)
class CostlyCase:
    build: Callable[[Target], list[RawRequest]]
    seconds: float = 8  # after which the client leaves
    is_repeated: bool = False  # each request is sent again as soon as it has been answered
    is_mixed: bool = True  # into the soak with kills, whose cache is small
    required_status: int | None = None  # of every costly request
    most_growth_mib: int = MOST_GROWTH_MIB
    judges_bystander: bool = True
    bystander_has_grammar: bool = False
    kills_shard: bool = False


def _chat(content: str | list[Json], **settings: Any) -> Json:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 16, "temperature": 1} | settings


def _completion(prompt: str | list[str], **settings: Any) -> RawRequest:
    body = {"prompt": prompt, "max_tokens": 16, "temperature": 1, "ignore_eos": True}
    return post("/v1/completions", body | settings)


def _tgi(inputs: str, **parameters: Any) -> Json:
    return {"inputs": inputs, "parameters": {"max_new_tokens": 16} | parameters}


def _with_image(file: bytes) -> RawRequest:
    return post(CHAT_ROUTE, _chat([image_part(data_uri(file))]))


def _with_video(file: bytes) -> RawRequest:
    url = data_uri(file).replace("image/png", "video/mp4", 1)
    return post(CHAT_ROUTE, _chat([{"type": "video_url", "video_url": {"url": url}}]))


def _with_schema(schema: Json, **settings: Any) -> RawRequest:
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return post(CHAT_ROUTE, _chat("Answer in JSON.", response_format=response_format, **settings))


def _prompts(number: int, tokens: int = 10) -> list[str]:
    return [digits(tokens) for _ in range(number)]


def schema_chain(target: Target) -> list[RawRequest]:
    """Send three schemas of 105 KB, whose definitions refer to each other in a chain of 3,000."""
    requests = []
    for letter in "abc":
        definitions = {f"{letter}{number}": {"$ref": f"#/$defs/{letter}{number + 1}"} for number in range(3000)}
        definitions[f"{letter}3000"] = {"type": "integer"}
        requests.append(_with_schema({"$defs": definitions, "$ref": f"#/$defs/{letter}0"}))
    return requests


def logit_bias(target: Target) -> list[RawRequest]:
    """Send 8 prompts with `n` 48 and a `logit_bias` of 50,000 entries."""
    bias = dict.fromkeys(range(min(50_000, target.vocab_size)), 1)
    return [_completion(_prompts(8), n=target.rows(48), logit_bias=bias)]


def many_rows(target: Target) -> list[RawRequest]:
    """Send 32 prompts with `n` 64."""
    return [_completion(_prompts(32, 4), n=target.rows(64), max_tokens=target.fitting(200))]


def nested_arrays(target: Target) -> list[RawRequest]:
    """Send 20 MB of nested empty arrays in an unknown field."""
    arrays = b",".join([b"[" * 100 + b"]" * 100] * 100_000)
    return [post(CHAT_ROUTE, b'{"messages":[{"role":"user","content":"Hi"}],"max_tokens":8,"x":[%b]}' % arrays)]


def percent_uri(target: Target) -> list[RawRequest]:
    """Send a data URI of 8 million `%42`."""
    return [post(CHAT_ROUTE, _chat([image_part("data:image/png;base64," + "%42" * 8_000_000)]))]


def huge_prompts(target: Target) -> list[RawRequest]:
    """Send three requests, each with a prompt of 3.6 million characters."""
    return [
        post(CHAT_ROUTE, _chat(prose(3_600_000))),
        post("/generate", _tgi(prose(3_600_000))),
        _completion(prose(3_600_000)),
    ]


def huge_prompt_list(target: Target) -> list[RawRequest]:
    """Send one request with three prompts of 3.6 million characters."""
    return [_completion([prose(3_600_000) for _ in range(3)])]


def palette_images(target: Target) -> list[RawRequest]:
    """Send four palette PNGs of 11,000² pixels with transparency."""
    return [_with_image(huge_png("P")) for _ in range(4)]


def uploads(target: Target) -> list[RawRequest]:
    """Begin ten uploads that announce 250 MiB, send 200 and stall."""
    body = b'{"inputs":"'.ljust(200 << 20, b"a")
    return [post("/generate", body, {"Content-Length": str(250 << 20)})] * 10


def wide_schemas(target: Target) -> list[RawRequest]:
    """Send three schemas of 7,000 properties."""
    requests = []
    for letter in "abc":
        properties = {f"{letter}{number}": {"type": "string"} for number in range(7000)}
        requests.append(_with_schema({"type": "object", "properties": properties}))
    return requests


def optional_properties(target: Target) -> list[RawRequest]:
    """Send a schema of 600 optional properties."""
    properties = {f"p{number}": {"type": "boolean"} for number in range(600)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return [_with_schema(schema, max_tokens=200, n=4)]


def long_answers(target: Target) -> list[RawRequest]:
    """Send four requests of 32 prompts, each for 30,000 tokens."""
    return [_completion(_prompts(32), max_tokens=target.fitting(30_000)) for _ in range(4)]


def long_beam_search(target: Target) -> list[RawRequest]:
    """Send a beam search of 20,000 tokens."""
    return [_completion(digits(10), use_beam_search=True, n=4, max_tokens=target.fitting(20_000))]


def cross_origin(target: Target) -> list[RawRequest]:
    """Send a `text/plain` POST as a browser does for a page of another origin."""
    headers = {"Content-Type": "text/plain", "Origin": "https://elsewhere.example"}
    return [post(CHAT_ROUTE, _chat("Hi"), headers), post("/generate", _tgi("Hi"), headers)]


def crowd(target: Target) -> list[RawRequest]:
    """Send 400 plain requests."""
    return [post(CHAT_ROUTE, _chat(prompt, max_tokens=32, temperature=0, ignore_eos=True)) for prompt in _prompts(400)]


def tiny_messages(target: Target) -> list[RawRequest]:
    """Send a chat of 100,000 tiny messages, on both routes that answer one."""
    body = _chat("") | {"messages": [{"role": "user", "content": "a"}] * 100_000}
    return [post(CHAT_ROUTE, body), post("/invocations", body)]


def padded_image(target: Target) -> list[RawRequest]:
    """Send a valid data URI of 200 MB."""
    return [_with_image(padded_png(150_000_000))]


def rgba_image(target: Target) -> list[RawRequest]:
    """Send an RGBA PNG of 11,000² pixels."""
    return [post("/", _tgi(f"![]({data_uri(huge_png('RGBA'))})"))]


def grey_image(target: Target) -> list[RawRequest]:
    """Send a 16-bit grey PNG of 11,000² pixels."""
    return [post("/generate_stream", _tgi(f"![]({data_uri(huge_png('I;16'))})"))]


def many_images(target: Target) -> list[RawRequest]:
    """Send four requests, each with 256 small files of huge images over 32 prompts."""

    def prompt() -> str:
        return "".join(f"![]({data_uri(huge_png('1'))})" for _ in range(8))

    return [_completion([prompt() for _ in range(32)]) for _ in range(4)]


def echo(target: Target) -> list[RawRequest]:
    """Send four prompts of 8,000 tokens with `echo`, `logprobs` and `n` 64."""
    prompts = _prompts(4, target.fitting(8000))
    return [_completion(prompts, echo=True, logprobs=5, n=target.rows(64), max_tokens=2)]


def best_of(target: Target) -> list[RawRequest]:
    """Send a prompt of 8,000 tokens with `best_of` 64 and every detail that TGI's routes can give."""
    details = {"details": True, "decoder_input_details": True, "top_n_tokens": 20, "return_full_text": True}
    body = _tgi(digits(target.fitting(8000)), best_of=target.rows(64), do_sample=True, max_new_tokens=32, **details)
    return [post("/generate", body)]


def unread_stream(target: Target) -> list[RawRequest]:
    """Ask for a stream with `n` 64, 20 `top_logprobs` and 64 long stop strings, and do not read it."""
    settings = {"stream": True, "n": target.rows(64), "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    body = _chat("Hi", stop=_prompts(64, 1024), max_tokens=None, **settings)
    return [replace(post(CHAT_ROUTE, body), reads_answer=False)]


def wide_beams(target: Target) -> list[RawRequest]:
    """Send a search with 32 beams, 64 `stop_token_ids` and a repetition penalty, on a prompt of 16,000 tokens."""
    settings = {"use_beam_search": True, "n": target.rows(32), "repetition_penalty": 1.3}
    settings["stop_token_ids"] = list(range(64))
    return [_completion(digits(target.fitting(16_000)), max_tokens=target.fitting(400), ignore_eos=False, **settings)]


def slow_masks(target: Target) -> list[RawRequest]:
    """Send a regex whose masks are slow to compute, with `n` 64."""
    regex = {"type": "regex", "value": r"(\w|\s)*a(\w|\s){200}"}
    return [post(CHAT_ROUTE, _chat("Hi", response_format=regex, n=target.rows(64), max_tokens=None))]


def growing_grammars(target: Target) -> list[RawRequest]:
    """Send 16 different regexes, whose lexers grow by about 270 KB with each token."""
    regexes = [{"type": "regex", "value": rf"[\w\s]{{{50_000 + number}}}"} for number in range(16)]
    return [post(CHAT_ROUTE, _chat("Hi", response_format=regex, max_tokens=None)) for regex in regexes]


def truncate(target: Target) -> list[RawRequest]:
    """Send 8 million characters, of which `truncate` keeps the last 100 tokens."""
    return [post("/generate", _tgi(prose(8_000_000), truncate=100))]


def markdown_images(target: Target) -> list[RawRequest]:
    """Send a million Markdown images in one prompt, to be answered and to be tokenized."""
    body = _tgi("![](data:image/png)" * 1_000_000)
    return [post(route, body) for route in ("/generate_stream", "/invocations", "/tokenize")]


def tokenize(target: Target) -> list[RawRequest]:
    """Have 16 texts of 250,000 tokens tokenized."""
    return [post("/tokenize", {"inputs": text}) for text in _prompts(16, target.fitting(250_000))]


def chat_tokenize(target: Target) -> list[RawRequest]:
    """Have 16 chats of 250,000 tokens tokenized."""
    return [post("/chat_tokenize", _chat(text)) for text in _prompts(16, target.fitting(250_000))]


def long_prompts(target: Target) -> list[RawRequest]:
    """Send 32 prompts of 30,000 tokens."""
    return [_completion(_prompts(32, target.fitting(30_000)))]


def one_user(target: Target) -> list[RawRequest]:
    """Open 300 long streams for one `user`."""
    settings = {"user": "greedy", "stream": True, "max_tokens": target.fitting(30_000), "ignore_eos": True}
    return [post(CHAT_ROUTE, _chat(prompt, **settings)) for prompt in _prompts(300)]


def video(target: Target) -> list[RawRequest]:
    """Send half an hour of video."""
    return [_with_video(long_video(minutes=30))]


def huge_frames(target: Target) -> list[RawRequest]:
    """Send four small video files whose frames have 11,000² pixels."""
    file = video_of_huge_frames(HUGE_SIDE, HUGE_SIDE, kept_frames=16)
    return [_with_video(file + bytes(number)) for number in range(4)]


def frames_8k(target: Target) -> list[RawRequest]:
    """Send four videos in 8K, whose decoders keep three frames, as a camera's do."""
    file = video_of_huge_frames(7680, 4320, kept_frames=3)
    return [_with_video(file + bytes(number)) for number in range(4)]


def endless_pages(target: Target) -> list[RawRequest]:
    """Send eight PDFs of 1 KB, whose pages would take hours to draw."""
    return [_with_image(endless_pdf() + bytes(number)) for number in range(8)]


def huge_pages(target: Target) -> list[RawRequest]:
    """Send four small PDFs, whose pages have ten million shapes."""
    file = pdf_file([PdfPage("0 0 1 1 re f " * 10_000_000)])
    return [_with_image(file + bytes(number)) for number in range(4)]


def fetches(target: Target) -> list[RawRequest]:
    """Send 16 requests with four URLs of 60 MB files, which is within the limit, and one with 256, which is not."""
    requests = []
    for number, files in enumerate([4] * 16 + [256]):
        parts = [image_part(f"http://{target.file_host}/{number}/{file}.png") for file in range(files)]
        requests.append(post(CHAT_ROUTE, _chat(parts)))
    return requests


def endless_head(target: Target) -> list[RawRequest]:
    """Send a head with no end to its headers, and one with no end to a header."""
    opening = b"POST /generate HTTP/1.1\r\nHost: localhost\r\nX-Filler: "
    fillers = [b"a\r\nX-Filler: " * 5000, b"a" * 65_536]
    return [RawRequest(opening, filler, is_endless=True) for filler in fillers]


CASES = {
    "schema-chain": CostlyCase(schema_chain),
    "logit-bias": CostlyCase(logit_bias),
    "many-rows": CostlyCase(many_rows),
    "nested-arrays": CostlyCase(nested_arrays),
    "percent-uri": CostlyCase(percent_uri),
    "huge-prompts": CostlyCase(huge_prompts),
    "huge-prompt-list": CostlyCase(huge_prompt_list),
    "palette-images": CostlyCase(palette_images),
    "uploads": CostlyCase(uploads, most_growth_mib=1280),
    "wide-schemas": CostlyCase(wide_schemas, seconds=1),
    "next-grammar": CostlyCase(wide_schemas, seconds=1, bystander_has_grammar=True, is_mixed=False),
    "optional-properties": CostlyCase(optional_properties),
    "long-answers": CostlyCase(long_answers),
    "killed-beams": CostlyCase(long_beam_search, kills_shard=True, is_mixed=False),
    "cross-origin": CostlyCase(cross_origin, required_status=403),
    "crowd": CostlyCase(crowd, seconds=120, required_status=200, judges_bystander=False, is_mixed=False),
    "tiny-messages": CostlyCase(tiny_messages, is_repeated=True),
    "padded-image": CostlyCase(padded_image),
    "rgba-image": CostlyCase(rgba_image),
    "grey-image": CostlyCase(grey_image),
    "many-images": CostlyCase(many_images, is_mixed=False),
    "echo": CostlyCase(echo),
    "best-of": CostlyCase(best_of),
    "unread-stream": CostlyCase(unread_stream),
    "wide-beams": CostlyCase(wide_beams),
    "slow-masks": CostlyCase(slow_masks),
    "growing-grammars": CostlyCase(growing_grammars, seconds=30, is_mixed=False),
    "truncate": CostlyCase(truncate),
    "markdown-images": CostlyCase(markdown_images),
    "tokenize": CostlyCase(tokenize),
    "chat-tokenize": CostlyCase(chat_tokenize),
    "long-prompts": CostlyCase(long_prompts),
    "one-user": CostlyCase(one_user),
    "video": CostlyCase(video, is_mixed=False),
    "huge-frames": CostlyCase(huge_frames, seconds=20, is_mixed=False),
    "frames-8k": CostlyCase(frames_8k, seconds=60, required_status=200, is_mixed=False),
    "endless-pages": CostlyCase(endless_pages, is_mixed=False),
    "huge-pages": CostlyCase(huge_pages, seconds=20, is_mixed=False),
    "fetches": CostlyCase(fetches, is_mixed=False),
    "endless-head": CostlyCase(endless_head),
}
