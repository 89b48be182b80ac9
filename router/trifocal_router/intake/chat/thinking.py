"""Decides from the template and the prompt whether an answer begins inside a thought, or may open one."""

import numpy as np

from trifocal_proto import generate_pb2 as pb
from trifocal_router.errors import InvalidRequestError
from trifocal_router.request import ChatPrompt, InputPrompt
from trifocal_router.text.thoughts import CLOSE_TAG, OPEN_TAG, Thinking
from trifocal_router.text.tokenizer import Tokenizer

_GAP = "\n\n"  # that these models write between a thought and its answer
_TAIL_TOKENS = 8  # of a prompt: enough for a tag and the line breaks after it
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def is_turned_off(prompt: ChatPrompt) -> bool:
    """Return whether a chat asks for no thought. As in vLLM, `enable_thinking` goes before `reasoning_effort`."""
    is_enabled = prompt.template_kwargs.get("enable_thinking")
    return prompt.reasoning_effort == "none" if is_enabled is None else not is_enabled


def check_switches(prompt: ChatPrompt, template_reads_effort: bool) -> None:
    """Refuse values that a template with thoughts would misread."""
    if not isinstance(prompt.template_kwargs.get("enable_thinking"), bool | None):
        raise InvalidRequestError("`enable_thinking` must be true or false")
    effort = prompt.reasoning_effort
    if effort and effort not in _EFFORTS and not template_reads_effort:
        raise InvalidRequestError(f"`reasoning_effort` must be one of {', '.join(_EFFORTS)}. Given: {effort!r}")


def with_thought_closed(text: str) -> str:
    """Return a prompt's text with the thought at its end, if there is one, closed as Qwen's templates close it."""
    opened = text.rstrip()
    return f"{opened}\n\n{CLOSE_TAG}{_GAP}" if opened.endswith(OPEN_TAG) else text


class ThoughtTokens:
    """The tokens that frame a model's thoughts."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        (self._open_id,) = tokenizer.encode(OPEN_TAG)
        (self._close_id,) = tokenizer.encode(CLOSE_TAG)
        self._gap_ids = tokenizer.encode(_GAP)
        self._blank_ids = sorted({*tokenizer.encode("\n"), *self._gap_ids})

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "ThoughtTokens | None":
        """Return None unless each tag is one token."""
        has_tokens = all(len(tokenizer.encode(tag)) == 1 for tag in (OPEN_TAG, CLOSE_TAG))
        return cls(tokenizer) if has_tokens else None

    def thinking(
        self, given: InputPrompt, token_ids: np.ndarray, budget: int | None, has_grammar: bool
    ) -> Thinking | None:
        """Return how the answer to a prompt treats a thought. That of a raw prompt knows of none, but for a budget.

        Only the prompt's very end counts, so a tag that a user's text spells decides nothing.
        """
        is_chat = isinstance(given, ChatPrompt)
        if not is_chat and budget is None:
            return None
        end = self._tokenizer.decode(token_ids[-_TAIL_TOKENS:].tolist()).rstrip()
        is_open = end.endswith(OPEN_TAG)
        may_think = not (has_grammar and end.endswith(CLOSE_TAG))
        if isinstance(given, ChatPrompt):
            if not given.starts_answer and (begun := _begun_answer(given)) != "":
                is_open = may_think = begun is not None and begun.startswith(OPEN_TAG) and CLOSE_TAG not in begun
                if begun and not is_open and begun.rpartition(CLOSE_TAG)[2].strip():
                    tags = pb.Thinking(open_id=self._open_id, close_id=self._close_id)
                    return Thinking(tags, is_split=True, is_past=True)
            may_think = may_think and not is_turned_off(given)
        rules = pb.Thinking(
            open_id=self._open_id,
            close_id=self._close_id,
            is_open=is_open,
            budget=budget if may_think else 0,
            blank_ids=self._blank_ids,
            precedes_grammar=has_grammar,
            gap_ids=self._gap_ids if has_grammar else (),
        )
        return Thinking(rules, is_split=is_chat)


def _begun_answer(prompt: ChatPrompt) -> str | None:
    """Return the text of the assistant's message that the answer continues, or None if it continues none."""
    last = prompt.messages[-1]
    if not prompt.continue_final_message or last["role"] != "assistant":
        return None
    content = last["content"]
    return (content if isinstance(content, str) else "".join(part.get("text", "") for part in content)).lstrip()
