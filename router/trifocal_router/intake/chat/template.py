"""Applies a checkpoint's chat template, so that all that a chat says reaches the prompt or is refused."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from trifocal_models.processor import Processor
from trifocal_router.errors import InvalidRequestError
from trifocal_router.intake.chat.renderer import Renderer
from trifocal_router.intake.chat.tool_results import order_tool_results
from trifocal_router.intake.chat.turns import (
    Part,
    Turn,
    append_text,
    merge_system_turns,
    move_system_turns_to_user,
    read_turns,
)
from trifocal_router.request import ChatPrompt
from trifocal_router.structured.tools import OPEN_TAG
from trifocal_router.text.tokenizer import Tokenizer
from trifocal_router.unknown_fields import log_unknown_fields

_PROBE_QUESTION = {"role": "user", "content": "x"}
_PROBE_ANSWER = {"role": "assistant", "content": "x"}
_PROBE_TOOL = {"type": "function", "function": {"name": "a_probe"}}


class RenderedChat(NamedTuple):
    text: str  # for `Tokenizer.encode`, up to where the answer begins
    media: list[Part]  # in the order in which the template got them


class ChatTemplate:
    """A checkpoint's chat template, and what probing it has shown about it."""

    def __init__(self, source: str, tokenizer: Tokenizer, processor: Processor) -> None:
        self._renderer = Renderer(source, tokenizer, processor)
        first_turn = self._probe([_PROBE_QUESTION])
        opens_thoughts = first_turn.rstrip().endswith("<think>")
        self._always_thinks = opens_thoughts and "enable_thinking" not in self._renderer.variables

        # SmolVLM's template puts a space before an earlier answer, but leaves a new one's to the model. That space is
        # then no part of the answer: sent back in the next turn, it would be doubled.
        second_turn = self._probe([_PROBE_QUESTION, _PROBE_ANSWER, _PROBE_QUESTION])
        self.supplies_space = second_turn.startswith(first_turn + " x")

        # It must show the model its tools, and ask for calls in the format that we parse.
        with_tools = self._probe([_PROBE_QUESTION], tools=[_PROBE_TOOL])
        self._supports_tools = "a_probe" in with_tools and OPEN_TAG in with_tools and '"arguments"' in with_tools

    def apply(self, prompt: ChatPrompt) -> RenderedChat:
        variables = self._variables(prompt)
        turns = order_tool_results(read_turns(prompt.messages))
        if not self._supports_tools:
            turns = _with_tools_as_text(turns, prompt)
        if prompt.tools and prompt.tools.prompt:
            turns = append_text(turns, f"\n\n{prompt.tools.prompt}")
        turns = self._arranged(turns, variables, prompt.continue_final_message)
        text = self._renderer.render(turns, variables, prompt.continue_final_message)
        return RenderedChat(text, [part for turn in turns for part in turn.parts if part.kind != "text"])

    def _variables(self, prompt: ChatPrompt) -> dict[str, Any]:
        known = self._renderer.variables
        log_unknown_fields("chat_template_kwargs", (name for name in prompt.template_kwargs if name not in known))
        variables = {name: value for name, value in prompt.template_kwargs.items() if name in known}
        variables["add_generation_prompt"] = prompt.starts_answer
        if prompt.tools and self._supports_tools:
            variables["tools"] = list(prompt.tools.offered)
        if prompt.template_kwargs.get("documents") and "documents" not in known:
            raise InvalidRequestError("`documents` is not supported: this model's chat template has no place for them")
        if prompt.template_kwargs.get("enable_thinking") is False and self._always_thinks:
            raise InvalidRequestError(
                "`chat_template_kwargs.enable_thinking` cannot be false: this model always thinks"
            )
        if prompt.reasoning_effort:
            variables = self._effort_variables(prompt.reasoning_effort) | variables
        return variables

    def _effort_variables(self, effort: str) -> dict[str, Any]:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        has_effect = not self._renderer.variables.isdisjoint(variables)
        holds_anyway = effort == "none" and not self._always_thinks
        if not (has_effect or holds_anyway):
            raise InvalidRequestError("`reasoning_effort` is not supported: this model's chat template cannot set it")
        return variables

    def _arranged(self, turns: list[Turn], variables: dict[str, Any], continues: bool) -> list[Turn]:
        """Return the first arrangement of the turns that the template shows whole, or refuse them."""
        refusals = []
        for arranged in _arrangements(turns, continues):
            try:
                self._renderer.check(arranged, variables, continues)
            except InvalidRequestError as refusal:
                refusals.append(str(refusal))
            else:
                return arranged
        raise InvalidRequestError(refusals[-1])

    def _probe(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        try:
            return self._renderer.render(read_turns(messages), variables)
        except InvalidRequestError:
            return ""


def _arrangements(turns: list[Turn], continues: bool) -> Iterator[list[Turn]]:
    """Yield the turns as they are, for a template that has one system message, and for one that has none."""
    yield turns
    has_system_turns = any(turn.role == "system" for turn in turns)
    if has_system_turns and not (continues and turns[-1].role == "system"):
        yield merge_system_turns(turns)
        yield move_system_turns_to_user(turns)


def _with_tools_as_text(turns: list[Turn], prompt: ChatPrompt) -> list[Turn]:
    """Return the turns for a template that has no tools. Only a call that a grammar enforces can be asked for."""
    tools = prompt.tools
    has_earlier_calls = any(turn.role == "tool" or turn.tool_calls for turn in turns)
    if has_earlier_calls or (tools and not tools.required):
        raise InvalidRequestError(
            "this model's chat template has no tools, so it takes no tool calls or results in `messages`, and "
            "`tools` only with a `tool_choice` that is required or names one"
        )
    return append_text(turns, tools.instruction()) if tools else turns
