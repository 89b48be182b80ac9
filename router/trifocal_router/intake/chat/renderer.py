"""Gives a template its messages in a form that it can read, and finds out whether it shows them all."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trifocal_models.processor import Processor
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.chat.masking import MaskedText, Masker
from trifocal_router.intake.chat.sandbox import compile_template
from trifocal_router.intake.chat.turns import Turn, append_text, read_turns
from trifocal_router.text.tokenizer import Tokenizer

# Numbers that no request or template has.
_MARK = str(10**20 + secrets.randbelow(10**20))
_END_MARK = str(10**20 + secrets.randbelow(10**20))
_NUMBER_DIGITS = 7
_STAND_IN = re.compile(rf"{_MARK}(\d{{{_NUMBER_DIGITS}}})")
_IN_PRINTED_PART = re.compile(rf"""type['"]:\s*['"]text['"],\s*['"]text['"]:\s*['"]{_MARK}""", re.IGNORECASE)
_QUESTION = {"role": "user", "content": "x"}
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {}}}
# For each role, a chat in which that role's form of content is tried. Later ones rely on what earlier ones have shown.
_PROBE_CHATS: dict[str, list[dict[str, Any]]] = {
    "user": [_QUESTION],
    "assistant": [_QUESTION, {"role": "assistant", "content": "x"}, _QUESTION],
    "system": [{"role": "system", "content": "x"}, _QUESTION],
    "tool": [
        _QUESTION,
        {"role": "assistant", "content": "x", "tool_calls": [_CALL]},
        {"role": "tool", "content": "x", "tool_call_id": _CALL["id"]},
    ],
}


class Renderer:
    """A compiled template. In the text that it renders, only the template can have begun a control token.

    Some templates read a message's content only as a string, and some only as parts. Given the other form, they may
    fail, drop it, or print a list. Content goes in the request's own form where the template reads that.
    """

    def __init__(self, source: str, tokenizer: Tokenizer, processor: Processor) -> None:
        self._template, self.variables = compile_template(source)
        self._masker = Masker(tokenizer, source, reserved=processor.respellings)
        self._defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **tokenizer.named_tokens}
        # What stands for an image or a video in a string, where the template has no say.
        video_marker = processor.inline_marker.replace(processor.marker, processor.video_marker or "")
        self._markers = {"image": processor.inline_marker, "video": video_marker}

        self._needs_string: dict[str, bool] = {}  # by role, unless the template reads both forms
        for role, chat in _PROBE_CHATS.items():
            reads_string = self._reads(chat, role, as_string=True)
            if not (reads_string and self._reads(chat, role, as_string=False)):
                self._needs_string[role] = reads_string

    def render(self, turns: list[Turn], variables: Mapping[str, Any], continues: bool = False) -> str:
        """Return the text for `Tokenizer.encode`. If the answer `continues` the last turn, it ends with that turn's."""
        if not continues:
            return self._render(turns, variables)
        # The template would close the last message, so the text is cut at a mark that is put at its end.
        text, found, rest = self._render(append_text(turns, f"{_END_MARK} "), variables).rpartition(_END_MARK)
        if not found:
            raise InvalidRequestError("`continue_final_message` does not work with this model's chat template")
        is_trimmed = not rest.startswith(" ")
        return text.rstrip() if is_trimmed else text

    def check(self, turns: list[Turn], variables: Mapping[str, Any], continues: bool = False) -> None:
        """Refuse turns of which the template would lose a text or a tool call.

        A template may edit a text on purpose, as when it cuts old thoughts, so the search is for stand-ins.
        """
        stand_ins = _StandIns()
        text = self.render([stand_ins.replace_in(turn) for turn in turns], variables, continues)
        if lost := stand_ins.first_lost(text):
            raise InvalidRequestError(
                f"`{lost}` would not reach the model: its chat template has no place for it there"
            )

    def _render(self, turns: list[Turn], variables: Mapping[str, Any]) -> str:
        try:
            messages = [self._message(turn) for turn in turns]
            return self._template.render(self._defaults | self._masker.mask(dict(variables)), messages=messages)
        except InvalidRequestError:
            raise
        except Exception as error:  # a template is a program, and the request gives it values of any type
            raise InvalidRequestError(f"the chat template refused the messages: {error!s:.500}") from error

    def _message(self, turn: Turn) -> dict[str, Any]:
        is_answer = turn.role == "assistant"
        texts = [self._masker.mask(part.text, is_answer) for part in turn.parts]
        content: str | list[dict[str, str]]
        if self._needs_string.get(turn.role, turn.is_string):
            pieces = [self._markers.get(part.kind, text) for part, text in zip(turn.parts, texts, strict=True)]
            content = MaskedText("\n".join(pieces))
        else:
            content = [
                {"type": "text", "text": text} if part.kind == "text" else {"type": part.kind}
                for part, text in zip(turn.parts, texts, strict=True)
            ]
        return {"role": turn.role, "content": content, **self._masker.mask(turn.fields)}

    def _reads(self, chat: list[dict[str, Any]], role: str, as_string: bool) -> bool:
        """Return whether the template shows a role's content in one form, with and without thoughts before it."""
        turns = [replace(turn, is_string=as_string) if turn.role == role else turn for turn in read_turns(chat)]
        try:
            self.check(turns, {})
            self.render([_with_thoughts(turn) for turn in turns], {})
        except InvalidRequestError:
            return False
        return True


class _StandIns:
    """Numbers that take the place of a chat's texts. Digits come through any filter that a template applies."""

    def __init__(self) -> None:
        self._names: list[str] = []  # of what each stands for

    def replace_in(self, turn: Turn) -> Turn:
        parts = [
            part._replace(text=self._new(f"messages.{part.message_index}.content")) if part.text.strip() else part
            for part in turn.parts
        ]
        fields = dict(turn.fields)
        if turn.tool_calls:
            name = f"messages.{turn.message_index}.tool_calls"
            fields["tool_calls"] = [
                call | {"function": call["function"] | {"name": self._new(name)}} for call in turn.tool_calls
            ]
        return replace(turn, parts=parts, fields=fields)

    def first_lost(self, text: str) -> str | None:
        """Name the first text whose stand-in is missing, or stands only in a list of parts that was printed whole."""
        shown = set(map(int, _STAND_IN.findall(_IN_PRINTED_PART.sub("", text))))
        return next((name for number, name in enumerate(self._names) if number not in shown), None)

    def _new(self, name: str) -> str:
        self._names.append(name)
        return f"{_MARK}{len(self._names) - 1:0{_NUMBER_DIGITS}}"


def _with_thoughts(turn: Turn) -> Turn:
    if turn.role != "assistant":
        return turn
    return replace(turn, parts=[part._replace(text=f"<think>x</think>{part.text}") for part in turn.parts])
