"""Whatever a request says takes effect or is refused by name."""

import copy
import json
import logging
from typing import get_args

import pytest
from openai.types import chat as openai_chat
from openai.types import completion_create_params, shared_params
from pydantic import BaseModel
from transformers import processing_utils
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorKwargs
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorKwargs
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorKwargs

from tests.support.pictures import data_uri, picture
from tests.support.videos import video_file
from trifocal_router.api.bodies import parse_body
from trifocal_router.api.fields import Fields
from trifocal_router.api.openai import media_fields, messages, tool_fields
from trifocal_router.api.openai.request import ChatBody, CompletionBody, Prediction, StreamOptions
from trifocal_router.api.tgi.request import CompatibleBody
from trifocal_router.errors import InvalidRequestError
from trifocal_router.options import Options

IMAGE = data_uri(picture(1, 56, 56))
VIDEO = data_uri(video_file(1))
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
SAMPLING = {"seed": 1, "max_tokens": 2, "ignore_eos": True}
IO_KWARGS = {"mm_processor_kwargs": {}, "media_io_kwargs": {"image": {}, "video": {}}, "stream_options": {}}
PARTS = [
    {"type": "text", "text": "Hi"},
    {"type": "refusal", "refusal": "No"},
    {"type": "image_url", "image_url": {"url": IMAGE}},
    {"type": "video_url", "video_url": {"url": VIDEO}},
    {"type": "file", "file": {"file_data": IMAGE}},
]
SAMPLED = {"fps": 30, "frames_indices": [0, 15]}
CALLS = {"tool_calls": [{"function": {"name": "f"}}], "function_call": {"name": "f"}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}]} | SAMPLING
FUNCTIONS = [{"name": "f"}, {"name": "other"}]
WITH_TOOLS = CHAT | {"tools": [{"function": each} for each in FUNCTIONS]}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "f"}}]}}
STREAMED = {"stream": True, "stream_options": {}}
COMPLETION = {"prompt": f"Hi ![]({IMAGE})"} | SAMPLING
GENERATE = {"inputs": f"Hi ![]({IMAGE})", "parameters": {"max_new_tokens": 2, "do_sample": True, "seed": 1}}

# A field is used if, in any of these, giving it a value changes the request for the engine, or the reply.
BODIES = [
    (ChatBody, CHAT | {"logprobs": True}),
    (ChatBody, CHAT | STREAMED),
    (ChatBody, CHAT | {"stream": True, "stream_options": {"include_usage": True}}),
    (ChatBody, CHAT | {"guided_json": SCHEMA, "ignore_eos": False}),
    (ChatBody, CHAT | IO_KWARGS | {"messages": [{"role": "user", "content": PARTS}]}),
    (ChatBody, CHAT | {"messages": [{"role": "assistant", **CALLS}]}),
    (ChatBody, CHAT | {"messages": [{"role": "user", "content": PARTS}], "media_io_kwargs": {"video": SAMPLED}}),
    (ChatBody, CHAT | {"prediction": {"type": "content", "content": "Hi"}}),
    (CompletionBody, COMPLETION | {"prediction": {"type": "content", "content": "Hi"}}),
    (ChatBody, WITH_TOOLS),
    (ChatBody, WITH_TOOLS | {"tool_choice": {"function": {"name": "f"}}}),
    (ChatBody, WITH_TOOLS | {"tool_choice": ALLOWED}),
    (ChatBody, CHAT | {"functions": FUNCTIONS, "function_call": {"name": "f"}}),
    (CompletionBody, COMPLETION | {"logprobs": 0}),
    (CompletionBody, COMPLETION | STREAMED),
    (CompatibleBody, GENERATE),
    (CompatibleBody, GENERATE | {"parameters": {"max_new_tokens": 2}}),
]
ROUTES = {ChatBody: "/v1/chat/completions", CompletionBody: "/v1/completions", CompatibleBody: "/"}
VALUES = [True, False, 1, 3, 0.5, "other", ["other"], [7], {"7": 1}, SCHEMA]  # which are tried in turn
OTHER_VALUES = {
    "messages": [{"role": "user", "content": "Other"}],
    "role": "system",
    "detail": "low",
    "repetition_detection": {"max_pattern_size": 4, "min_count": 3},
    "mode": "required",
    "documents": [{"text": "a"}],
    "response_format": {"type": "json_object"},
    "grammar": {"type": "regex", "value": "a"},
    "structured_outputs": {"regex": "a"},
    "guided_decoding_backend": "xgrammar:disable-any-whitespace",
}
TAGS = {"type"}  # each has one value, and any other is refused
# These are not the engine's. `test_callers.py` shows them at work.
NOT_FOR_THE_ENGINE = {"user", "priority"}

# The fields of vLLM 0.36's requests, and those that its earlier releases and TGI's had.
VLLM_SHARED = """
    use_beam_search top_k min_p repetition_penalty watermarking length_penalty stop_token_ids ignore_eos min_tokens
    include_stop_str_in_output skip_special_tokens spaces_between_special_tokens truncate_prompt_tokens truncation_side
    prompt_logprobs logprob_token_ids allowed_token_ids bad_words echo add_special_tokens structured_outputs priority
    request_id session_id return_tokens_as_token_ids return_token_ids return_weight_versions routed_experts_prompt_start
    return_token_offsets mm_payload return_mm_kwargs cache_salt kv_transfer_params ec_transfer_params vllm_xargs
    repetition_detection thinking_token_budget stream_interval response_format best_of early_stopping logits_processors
    guided_json guided_regex guided_choice guided_grammar guided_whitespace_pattern guided_decoding_backend
"""
VLLM_CHAT = """
    include_reasoning add_generation_prompt continue_final_message documents chat_template chat_template_kwargs
    media_io_kwargs mm_processor_kwargs return_prompt_text structural_tag tool_prompt guideline
"""
OTHERS_FIELDS = {
    ChatBody: [openai_chat.completion_create_params.CompletionCreateParamsStreaming, VLLM_SHARED, VLLM_CHAT],
    CompletionBody: [completion_create_params.CompletionCreateParamsStreaming, VLLM_SHARED, "prompt_embeds"],
    StreamOptions: [openai_chat.ChatCompletionStreamOptionsParam, "continuous_usage_stats"],
    messages.Message: [
        *get_args(openai_chat.ChatCompletionMessageParam),
        " ".join(openai_chat.ChatCompletionMessage.model_fields),
        "reasoning reasoning_content tools task",
    ],
    messages.TextPart: [openai_chat.ChatCompletionContentPartTextParam],
    messages.ImagePart: [openai_chat.ChatCompletionContentPartImageParam, "uuid"],
    messages.ImageUrl: [openai_chat.chat_completion_content_part_image_param.ImageURL],
    messages.FilePart: [openai_chat.chat_completion_content_part_param.File],
    messages.File: [openai_chat.chat_completion_content_part_param.FileFile],
    Prediction: [openai_chat.ChatCompletionPredictionContentParam],
    messages.ToolCall: [openai_chat.ChatCompletionMessageFunctionToolCallParam],
    tool_fields.Function: [shared_params.FunctionDefinition, "arguments"],
    media_fields.ProcessorKwargs: [
        processing_utils.ImagesKwargs,
        processing_utils.VideosKwargs,
        Qwen2VLImageProcessorKwargs,
        Idefics3ImageProcessorKwargs,
        GotOcr2ImageProcessorKwargs,
    ],
}


def models_under(annotation):
    """Yield the pydantic models in an annotation, and in the annotations of their fields."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
        for field in annotation.model_fields.values():
            yield from models_under(field.annotation)
    for argument in get_args(annotation):
        yield from models_under(argument)


MODELS = {model for body in ROUTES for model in models_under(body)}


def objects_in(value, path=()):
    """Yield each object of a parsed body, with its path."""
    if isinstance(value, BaseModel):
        yield value, path
        for name in value.model_fields_set:
            yield from objects_in(getattr(value, name), (*path, name))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from objects_in(item, (*path, index))


def changed(body, path, name, value):
    body = copy.deepcopy(body)
    target = body
    for key in path:
        target = target[key]
    target[name] = value
    return body


def translated(body_type, body):
    parsed = parse_body(json.dumps(body).encode(), body_type)
    if body_type is ChatBody:
        return parsed.to_request({})
    if body_type is CompletionBody:
        return parsed.to_requests({}, "<image>", Options())
    return parsed.to_request("<image>", Options(), streamed=False)


def reply_to(server, body_type, body):
    """Return a reply less what differs from one time to the next."""

    def steady(fields):
        return {key: value for key, value in fields.items() if key not in ("created", "cached_tokens")} | (
            {"id": len(fields["id"])} if isinstance(fields.get("id"), str) else {}
        )

    lines = server.http.post(ROUTES[body_type], json=body).text.replace("data: ", "").replace("[DONE]", "")
    return [json.loads(line, object_hook=steady) for line in lines.splitlines() if line]


def is_used_or_refused(server, model, name):
    values = [OTHER_VALUES[name]] if name in OTHER_VALUES else VALUES
    accepted = []
    for body_type, body in BODIES:
        for found, path in objects_in(parse_body(json.dumps(body).encode(), body_type)):
            if type(found) is not model:
                continue
            if isinstance(getattr(found, name, None), BaseModel) or any(objects_in(getattr(found, name, None))):
                return True  # it holds objects, whose own fields are tried
            for value in values:
                other = changed(body, path, name, value)
                try:
                    if translated(body_type, other) != translated(body_type, body):
                        return True
                except InvalidRequestError as refusal:
                    if f"{name}` is not supported" in str(refusal) or f"{name}` takes no" in str(refusal):
                        return True
                else:
                    accepted.append((body_type, body, other))
    return any(reply_to(server, kind, other) != reply_to(server, kind, body) for kind, body, other in accepted)


def test_every_field_of_our_request_models_is_used_or_refused(server):
    unused = []
    for model in MODELS:
        assert issubclass(model, Fields), f"{model} would drop fields without a word"
        names = (model.model_fields.keys() - TAGS - NOT_FOR_THE_ENGINE) | model.refused.keys()
        names -= {"include_reasoning"}  # which needs a model that thinks, as in test_reasoning.py
        if model is CompletionBody:  # what it shares with a chat goes through the same code, and is tried there
            names -= {"mm_processor_kwargs", "media_io_kwargs", "guided_whitespace_pattern"}
        unused += [f"{model.__name__}.{name}" for name in names if not is_used_or_refused(server, model, name)]
    assert sorted(unused) == []


def test_that_walk_finds_a_field_that_is_dropped(server):
    assert not is_used_or_refused(server, ChatBody, "priority")


@pytest.mark.parametrize("model", OTHERS_FIELDS, ids=lambda model: model.__name__)
def test_every_field_that_others_define_has_been_decided_on(model):
    names = set()
    for source in OTHERS_FIELDS[model]:
        names.update(source.split() if isinstance(source, str) else source.__annotations__)
    assert names and not names - {*model.model_fields, *model.refused, *model.harmless}
    assert model.model_fields.keys().isdisjoint({*model.refused, *model.harmless})


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"chat_template": "{{ messages }}"}, "chat_template"),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, "truncation_side"),
        ({"mm_processor_kwargs": {"do_resize": False}}, "mm_processor_kwargs.do_resize"),
        (
            {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}},
            "media_io_kwargs.image.rgba_background_color",
        ),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages.0.audio"),
        ({"messages": [{"role": "user", "content": "Hi", "images": [IMAGE]}]}, "messages.0.images"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ({"documents": [{"text": "a"}]}, "documents"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "add_generation_prompt"),
        ({"mm_processor_kwargs": {"fps": 1}, "media_io_kwargs": {"video": {"fps": 2}}}, "mm_processor_kwargs.fps"),
        ({"functions": FUNCTIONS, "tools": WITH_TOOLS["tools"]}, "functions"),
        ({"functions": FUNCTIONS, "function_call": {"name": "absent"}}, "function_call"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [10**6]}, "allowed_token_ids"),
        ({"bad_words": [""]}, "bad_words"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"cache_salt": ""}, "cache_salt"),
    ],
)
def test_a_refusal_is_a_400_that_names_the_field(server, fields, name):
    response = server.http.post(ROUTES[ChatBody], json=CHAT | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, name)


def test_too_many_images_are_refused_before_each_is_read():
    unsound = {"type": "video_url", "video_url": {"url": VIDEO, "fps": -1}}
    with pytest.raises(InvalidRequestError, match="--max-images"):
        ChatBody(messages=[{"role": "user", "content": [unsound] * 3}]).to_request({}, max_images=2)


def test_a_refused_field_that_asks_for_nothing_is_accepted(server):
    defaults = {"echo": False, "modalities": ["text"], "vllm_xargs": {}, "audio": None, "store": True, "nonsense": 1}
    assert reply_to(server, ChatBody, CHAT | defaults) == reply_to(server, ChatBody, CHAT)


def test_an_unknown_field_is_named_once_in_the_log(caplog):
    body = {"messages": [{"role": "user", "content": "Hi", "mood\nERROR": 1}], "temprature": 0, "store": True}
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            translated(ChatBody, body)
    assert [record.args for record in caplog.records] == [("'mood\\nERROR' in Message",), ("'temprature' in ChatBody",)]
