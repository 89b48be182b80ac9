"""OpenAI's replies, whole and in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import asdict
from importlib import metadata
from typing import Any

from trifocal_router.api.openai.request import Body, ChatBody, CompletionBody
from trifocal_router.generation import Generation, Token, plain_finish
from trifocal_router.structured.tools import CallReader

Json = dict[str, Any]

_FINGERPRINT = f"trifocal-{metadata.version('trifocal')}"  # TGI's client refuses a null


class Reply(ABC):
    id_prefix: str
    kinds: tuple[str, str]  # the `object` of the whole, and of a chunk

    def __init__(self, body: Body, generations: list[Generation], model_id: str) -> None:
        """There is a generation for each prompt."""
        self.body, self.generations, self.tokenizer = body, generations, generations[0].tokenizer
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model_id}
        self._header["system_fingerprint"] = _FINGERPRINT
        self._begun: set[int] = set()

    @abstractmethod
    def text_fields(self, index: int, generation: Generation, tokens: list[Token], is_first: bool) -> Json:
        """Of a choice, or in a stream of its next piece."""

    def whole(self) -> Json:
        n = self.generations[0].params.n
        choices = [(generation, choice) for generation in self.generations for choice in generation.ranked()[:n]]
        shown = [self._choice(index, each, choice.tokens) for index, (each, choice) in enumerate(choices)]
        return self._header | {"object": self.kinds[0], "choices": shown} | self._costs() | self._about_only_prompt()

    def chunk(self, number: int, token: Token) -> Json:
        generation, opening = self.generations[number], {} if self._begun else self._about_only_prompt()
        choice = self._choice(number * generation.params.n + token.choice, generation, [token])
        return self._header | {"object": self.kinds[1], "choices": [choice]} | opening

    def last_chunk(self) -> Json:
        return self._header | {"object": self.kinds[1], "choices": []} | self._costs()

    def _choice(self, index: int, generation: Generation, tokens: list[Token]) -> Json:
        fields: Json = {"index": index, "finish_reason": plain_finish(tokens[-1].finish), "logprobs": None}
        if self.body.return_token_ids:
            fields["token_ids"] = [token.id for token in tokens]
        if len(self.generations) > 1 and index not in self._begun:
            fields |= self._about_prompt(generation)
        fields |= self.text_fields(index, generation, tokens, index not in self._begun)
        self._begun.add(index)
        return fields

    def _about_only_prompt(self) -> Json:
        """With several prompts, each choice has these fields instead."""
        return self._about_prompt(self.generations[0]) if len(self.generations) == 1 else {}

    def _about_prompt(self, generation: Generation) -> Json:
        fields = Json()
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = generation.prompt.token_ids.tolist()
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [None] + [
                {id_: {"logprob": logprob, "decoded_token": self.tokenizer.token_text(id_)}}
                for id_, logprob in generation.scored_prompt[1:]
            ]
        return fields

    def _costs(self) -> Json:
        prompt = sum(len(generation.prompt) for generation in self.generations)
        generated = sum(generation.generated_tokens for generation in self.generations)
        details = {
            "cached_tokens": sum(generation.cached_tokens or 0 for generation in self.generations),
            "image_tokens": sum(len(image.token_ids) for each in self.generations for _, image in each.prompt.images),
        }
        usage: Json = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        stages = {"stages": list(map(asdict, self.generations[0].timeline.stages))} if self.body.return_stages else {}
        return {"usage": usage | {"prompt_tokens_details": details}} | stages


class ChatReply(Reply):
    id_prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    body: ChatBody

    def __init__(self, body: ChatBody, generations: list[Generation], model_id: str) -> None:
        super().__init__(body, generations, model_id)
        self._tools = body.offered_tools()
        self._readers: dict[int, CallReader] = {}

    def text_fields(self, index: int, generation: Generation, tokens: list[Token], is_first: bool) -> Json:
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = "".join(token.text for token in tokens)
        fields: Json = {"delta" if self.body.stream else "message": message}
        if self._tools:
            reader = self._readers.setdefault(index, CallReader(self._tools.parallel))
            message |= self._read_calls(reader, message["content"], is_last=bool(tokens[-1].finish))
            if reader.calls and plain_finish(tokens[-1].finish) == "stop":
                fields["finish_reason"] = "tool_calls"
        if self.body.logprobs:
            entries = [
                self._scored(t.id, t.logprob) | {"top_logprobs": [self._scored(*o) for o in t.top]} for t in tokens
            ]
            fields["logprobs"] = {"content": entries}
        return fields

    def _read_calls(self, reader: CallReader, text: str, is_last: bool) -> Json:
        """What the text adds to the content and to the calls."""
        content, known = len(reader.content), [len(call.arguments) for call in reader.calls]
        reader.add(text, is_last)
        calls: list[Json] = []
        for index, call in enumerate(reader.calls):
            place = {"index": index} if self.body.stream else {}
            if index >= len(known):
                function = {"name": call.name, "arguments": call.arguments}
                calls.append(place | {"id": call.id, "type": "function", "function": function})
            elif more := call.arguments[known[index] :]:
                calls.append(place | {"function": {"arguments": more}})
        new_content = reader.content[content:] or (None if reader.calls else "")
        return {"content": new_content} | ({"tool_calls": calls} if calls else {})

    def _scored(self, token_id: int, logprob: float) -> Json:
        data = self.tokenizer.token_bytes(token_id)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}


class CompletionReply(Reply):
    id_prefix, kinds = "cmpl", ("text_completion", "text_completion")
    body: CompletionBody

    def __init__(self, body: CompletionBody, generations: list[Generation], model_id: str) -> None:
        super().__init__(body, generations, model_id)
        self._offsets: Counter[int] = Counter()

    def text_fields(self, index: int, generation: Generation, tokens: list[Token], is_first: bool) -> Json:
        text_of = self.tokenizer.token_text
        scored: list[tuple[int, str, float | None, list | None]] = [(t.id, t.text, t.logprob, t.top) for t in tokens]
        text = "".join(token.text for token in tokens)
        if self.body.echo and is_first:
            given = self.body.prompts[index // generation.params.n]
            text = (given if isinstance(given, str) else self.tokenizer.text_of(given)) + text
            scored[:0] = [(id_, text_of(id_), logprob, None) for id_, logprob in generation.scored_prompt]
        if self.body.logprobs is None:
            return {"text": text}
        columns: dict[str, list] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for id_, added, logprob, top in scored:
            likeliest = None if top is None else {text_of(other): value for other, value in [*top, (id_, logprob)]}
            for column, value in zip(
                columns.values(), (text_of(id_), logprob, likeliest, self._offsets[index]), strict=True
            ):
                column.append(value)
            self._offsets[index] += len(added)
        return {"text": text, "logprobs": columns}
