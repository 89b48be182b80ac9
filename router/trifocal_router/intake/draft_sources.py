"""Tokenizes the texts that a request's answer is likely to repeat. The shard drafts from them; no model sees them."""

from dataclasses import replace

from trifocal_router.intake.pieces import Prompt
from trifocal_router.text.tokenizer import Tokenizer


def with_draft_sources(prompt: Prompt, prediction: str | None, tokenizer: Tokenizer, max_tokens: int) -> Prompt:
    return replace(prompt, text_layers=())
