"""Prepares the texts that a request's answer is likely to repeat. The shard drafts from them; no model sees them."""

import unicodedata
from dataclasses import replace

from trifocal_proto import generate_pb2 as pb
from trifocal_router.intake.pieces import Prompt

_MAX_BYTES = 1 << 18  # of each text, all of which the shard searches whenever an answer has lost its place

# What a typesetter puts on a page, and what a model reads there. PDFium has U+FFFE for a hyphen at a line's end.
_AS_READ = str.maketrans(
    dict.fromkeys("\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}", '"')
    | dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}", "'")
    | dict.fromkeys("\N{MINUS SIGN}\N{HYPHEN}\N{EN DASH}\N{EM DASH}", "-")
    | dict.fromkeys("\N{SOFT HYPHEN}\ufffe", "")
    | {chr(code): unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}  # ligatures, such as fi
)


def with_draft_sources(prompt: Prompt, prediction: str | None) -> Prompt:
    """Return the prompt with its text layers and a prediction in the form that the shard gets."""
    text_layer = " ".join(prompt.text_layers)[:_MAX_BYTES]
    in_one_line = " ".join(text_layer.translate(_AS_READ).split())  # a model joins the lines of a paragraph
    sources = pb.DraftSources(prediction=_bounded(prediction or ""), text_layer=_bounded(in_one_line))
    return replace(prompt, text_layers=(), draft_sources=sources)


def _bounded(text: str) -> bytes:
    return text[:_MAX_BYTES].encode(errors="replace")[:_MAX_BYTES]
